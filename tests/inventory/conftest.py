import pytest


@pytest.fixture(scope="session")
def ansible_core(tmp_path_factory):
    """Set up ansible-core in this process. It reads its settings when it is first imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANSIBLE_HOME", str(tmp_path_factory.mktemp("ansible")))
        patch.setenv("ANSIBLE_INVENTORY_ENABLED", "yaml,ini")
        patch.setenv("ANSIBLE_HOST_PATTERN_MISMATCH", "ignore")
        from ansible.plugins.loader import init_plugin_loader

        init_plugin_loader()
