from tests.workflows.labelling.conftest import patch_cli, patch_model, tiny_directory  # noqa: F401
