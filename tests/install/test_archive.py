import re
import ssl
import sys
from pathlib import Path

from cli_support import Terminal
from install_support import QUESTION, attempt, output
from mock_hub import REPO, MockHub
from served_hybrid import save_served_hybrid

NEWEST_GLIBC = 34  # as docs/building.md states


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_it_is_small_and_holds_nothing_of_nvidias(archive, prefix, settings):
    assert archive.stat().st_size < 50_000_000
    assert not list(prefix.rglob("libcu*"))
    assert (prefix / "lib/libstrait_cuda.so").exists() == (settings["STRAIT_CUDA"] == "ON")
    assert all(path.resolve().is_relative_to(prefix) for path in prefix.rglob("*"))


def test_cmake_installs_the_same_files(bin_dir, settings, prefix, tmp_path):
    install = [settings["CMAKE_COMMAND"], "--install", bin_dir.parent, "--prefix", tmp_path]
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libstrait_cuda.so").write_text("of an earlier installation")
    output([*install, "--component", "Unspecified"])  # cuBLAS would take long to copy
    assert files_under(tmp_path) == files_under(prefix)
    assert output([tmp_path / "bin/strait", "--version"], env={}).startswith("strait ")


def test_it_asks_the_system_for_little(prefix):
    binaries = [prefix / "bin/strait", *(prefix / "lib").rglob("*.so*")]
    own = {path.name for path in binaries}
    glibc = r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux.*"
    for path in binaries:
        headers = output(["objdump", "--private-headers", path])
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= NEWEST_GLIBC
        needed = set(re.findall(r"NEEDED +(\S+)", headers))
        folders = ":".join(re.findall(r"R(?:UN)?PATH +(\S+)", headers)).split(":")
        if path.name == "libstrait_cuda.so":
            needed = {name for name in needed if not name.startswith("libcublasLt.")}
            folders = [folder for folder in folders if not folder.startswith(("/usr/", "/opt/"))]
        assert all(name in own or re.fullmatch(glibc, name) for name in needed), (path, needed)
        assert all(folder.startswith("$ORIGIN") for folder in folders), (path, folders)
        if path.name.startswith("libstrait"):  # whose host may have loaded older ones
            assert not re.search(r"libstdc\+\+|libssl|libcrypto|libpcre|libfmt", str(needed))


def test_it_chats_through_a_link_with_line_editing(prefix, elsewhere, smollm2, tmp_path):
    link = tmp_path / "strait"
    link.symlink_to(prefix / "bin/strait")
    with Terminal(elsewhere(link, "chat", smollm2, "--max-tokens", 12, TERM="xterm")) as terminal:
        assert "dumb terminal" not in terminal.until_prompt()
        terminal.type("France?\x01What is the capital of \r")
        terminal.until("Paris")


def test_it_downloads_with_the_systems_certificates(prefix, elsewhere, tmp_path):
    certificates = tmp_path / "etc_ssl/certs"
    certificates.mkdir(parents=True)
    pem, openssl = tmp_path / "hub.pem", Path(sys.executable).with_name("openssl")
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    output([openssl, *request.split(), "-keyout", pem, "-out", pem])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    model = save_served_hybrid(tmp_path / "model")
    hub = MockHub({path.name: path.read_bytes() for path in model.iterdir()}, tls)
    chat = elsewhere(
        *(prefix / "bin/strait", "chat", REPO, "--max-tokens", 4, "--device", "cpu"),
        mounts=[(certificates.parent, "/etc/ssl")],
        HF_ENDPOINT=hub.hub.url,
        HOME=tmp_path,
    )
    try:
        assert "ca-certificates" in attempt(chat, QUESTION).stderr
        pem.rename(certificates / "ca-certificates.crt")
        done = attempt(chat, QUESTION)
        assert done.returncode == 0 and "tok/s" in done.stderr
    finally:
        hub.stop()
