from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest
from served_hybrid import own_template, save_served_hybrid
from server_support import Server

REAL_TEMPLATES = ["qwen3.5-small", "qwen3.5", "qwen3.6", "qwen3.8"]

# With room for every test's states, so that what one finds cached does not depend on the others.
SHARED = ["--served-model-name", "hybrid", "--max-saved-states", 4096]


@pytest.fixture(scope="session")
def hybrid_model(tmp_path_factory):
    return save_served_hybrid(tmp_path_factory.mktemp("served") / "hybrid")


@pytest.fixture(scope="session")
def server_pool(bin_dir, hybrid_model, tmp_path_factory):
    """A context that gives a function to start servers with, and stops them all at its end."""

    @contextmanager
    def pool():
        with ExitStack() as servers:

            def start(*flags, model=None, env=None, scripted=False):
                command = (
                    [bin_dir / "scripted_serve"] if scripted else [bin_dir / "strait", "serve"]
                )
                if model is None and "--dtype" not in flags:
                    flags += ("--dtype", "float32")
                scratch = tmp_path_factory.mktemp("server")
                server = Server(command, Path(model or hybrid_model), scratch, flags, env)
                servers.callback(server.stop)
                return server

            yield start

    return pool


@pytest.fixture
def start_server(server_pool):
    """start_server(*flags, model=the hybrid in f32, env=None, scripted=False), for one test."""
    with server_pool() as start:
        yield start


@pytest.fixture(scope="session")
def start_shared_server(server_pool):
    with server_pool() as start:
        yield start


@pytest.fixture(scope="session")
def smollm2_server(start_shared_server, smollm2):
    return start_shared_server("--served-model-name", "smollm2", model=smollm2)


@pytest.fixture(scope="session")
def hybrid_server(start_shared_server):
    return start_shared_server(*SHARED)


@pytest.fixture(scope="session")
def template_file(tmp_path_factory):
    """The path of "own", "json" (the same with JSON calls) or one of the real templates."""

    def find(name):
        if name in REAL_TEMPLATES:
            path = Path(__file__).resolve().parents[3] / "shared" / "templates" / f"{name}.jinja"
            if not path.exists():
                pytest.skip(f"needs the real template {path}")
            return path
        path = tmp_path_factory.mktemp("template") / f"{name}.jinja"
        path.write_text(own_template(json_calls={"own": False, "json": True}[name]))
        return path

    return find


@pytest.fixture(scope="session")
def scripted_with(start_shared_server, template_file):
    """The scripted server that has the named template."""

    @cache
    def server_for(template):
        flags = [*SHARED, "--chat-template", template_file(template)]
        server = start_shared_server(*flags, scripted=True)
        server.template = template
        return server

    return server_for


@pytest.fixture(scope="session")
def scripted(scripted_with):
    return scripted_with("own")


@pytest.fixture(params=["own", *REAL_TEMPLATES])
def templated(request, scripted_with):
    return scripted_with(request.param)
