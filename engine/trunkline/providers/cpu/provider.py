from trunkline.graph import Graph, Node
from trunkline.graph.facts import Facts
from trunkline.providers import Provider, Step


class CpuProvider(Provider):
    name = "CPUExecutionProvider"

    def claims(self, node: Node) -> bool:
        return False

    def compile(self, part: Graph, known: Facts) -> Step | None:
        return None
