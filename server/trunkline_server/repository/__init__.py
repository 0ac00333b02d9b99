"""The model repository: what is on disk, what is loaded, and keeping the two in step.

`stores` and `discovery` find models; `config_files` reads their settings; `loader` builds one version, through
`graph_file`, `ensemble`, `signature` and `warmup`; `fleet` swaps versions in and out; `repository` is the front.
"""

from trunkline_server.repository.config import ModelConfig
from trunkline_server.repository.errors import RepositoryError
from trunkline_server.repository.model import ServedModel
from trunkline_server.repository.repository import IndexEntry, Repository
from trunkline_server.repository.text import TextAssets

__all__ = ["IndexEntry", "ModelConfig", "Repository", "RepositoryError", "ServedModel", "TextAssets"]
