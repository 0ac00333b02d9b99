"""All that needs LLVM itself. Loading it takes 50 MiB, so this module is only imported when the cache has a miss."""

from functools import cache

import llvmlite.binding as llvm


def host() -> tuple[str, dict[str, bool]]:
    """The processor's name and features."""
    return llvm.get_host_cpu_name(), dict(llvm.get_host_cpu_features())


def compiled(text: str, triple: str, cpu: str, features: str) -> bytes:
    machine = _machine(triple, cpu, features)
    # Kernels choose their own vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


@cache
def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")
