"""Access control of a swarm, and the limits on what an invitation can configure on a peer."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml
from program import run_program
from swarms import Process, Swarm, find_free_address, needs_swarm

pytestmark = [pytest.mark.serial, needs_swarm]

UNBOUNDED_STEPS = "train.steps=1000000"


@contextmanager
def mock_hub():
    """Maps the token `hf_NAME` to the account NAME. Yields the environment and the request log."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            token = self.headers.get("Authorization", "")
            requests.append((self.path, token))
            is_valid = self.path == "/api/whoami-v2" and token.startswith("Bearer hf_")
            body = json.dumps({"type": "user", "name": token[10:]}).encode()
            self.send_response(200 if is_valid else 401)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, requests
        server.shutdown()


def test_unknown_expired_and_revoked_peers_are_rejected(training_run):
    with (
        Swarm(training_run, UNBOUNDED_STEPS) as swarm,
        Swarm(training_run, UNBOUNDED_STEPS, name="other") as other,
    ):
        host, ada = swarm.host(), swarm.join("ada")
        non_member = other.join("eve", f"swarm.peers={swarm.address}")
        expiring = swarm.start("join", swarm.invite("brief", "--days", 8 / 86400), "brief")
        ada.wait_for_step(5)
        old_invitation = swarm.invite("ada")
        assert (
            "no peer has acknowledged"
            not in run_program("swarm", "revoke", swarm.directory, "ada").stderr
        )
        assert "has revoked" in ada.wait_for_exit(2)
        # From another machine, which has not received the revocation.
        rejoined = swarm.start("join", old_invitation, "elsewhere")
        assert "has revoked" in rejoined.wait_for_exit(2) and rejoined.step == 0
        assert (
            "revoked permanently"
            in run_program("swarm", "invite", swarm.directory, "ada", status=2).stderr
        )
        assert "has expired" in expiring.wait_for_exit(2)
        host.wait_for_step(host.step + 5)
        assert "eve" not in host.stop()
        assert "has joined" not in non_member.log and non_member.step == 0
    assert (swarm.directory / "authority.key").stat().st_mode & 0o077 == 0


def test_the_service_admits_listed_accounts(training_run):
    allowed, token = training_run.directory / "allowed.txt", training_run.directory / "token"
    allowed.write_bytes(b"\xef\xbb\xbfAda\r\n\r\n# friends\r\n bo  # too\r\n")
    with Swarm(training_run, "swarm.wait_for=2") as swarm, mock_hub() as (env, requests):
        arguments = ["admit", swarm.directory, "--allow", allowed, "--listen", find_free_address()]
        service, host = Process(swarm, "service", *arguments, env=env), swarm.host()
        service.wait_until(lambda: "admitting" in service.log)
        admission_token = swarm.directory / "ticket.invite"
        assert json.loads(admission_token.read_text()).keys() == {
            "tandem_invitation",
            "authority",
            "service",
        }

        token_env = {"HF_TOKEN": "hf_ada"}
        assert "--token-file" in swarm.start(
            "join", admission_token, "a", env=token_env
        ).wait_for_exit(2)
        assert not requests
        for text, message in [
            ("hf_eve", "eve is not on the list"),
            ("x", "not recognize this token"),
        ]:
            token.write_text(text)
            assert message in swarm.start(
                "join", admission_token, "a", "--token-file", token
            ).wait_for_exit(2)
        token.write_bytes(b"\xef\xbb\xbfhf_ada\r\n")
        swarm.start("join", admission_token, "a", "--token-file", token).wait_for_exit()
        assert "ada@hf has joined" in host.wait_for_exit()
        assert "hf_" not in service.log


def change_recipe(**sections):
    def apply_change(invitation):
        recipe = yaml.safe_load(invitation["recipe"])
        for name, value in sections.items():
            recipe[name] = recipe[name] | value if isinstance(value, dict) else value
        invitation["recipe"] = yaml.safe_dump(recipe)

    return apply_change


def test_an_invitation_accesses_only_the_output_and_the_cache(training_run):
    private_file, forbidden_path = training_run.corpus, training_run.directory / "trap"

    def bundle_file(name):
        def apply_change(invitation):
            invitation["files"][name] = base64.b64encode(bytes(private_file)).decode()
            change_recipe(data={"train": [name]})(invitation)

        return apply_change

    with Swarm(training_run) as swarm, mock_hub() as (env, requests):
        file = swarm.invite("ada")
        original = file.read_text()

        def join(apply_change, *arguments):
            invitation = json.loads(original)
            apply_change(invitation)
            file.write_text(json.dumps(invitation))
            return swarm.start("join", file, "ada", *arguments, env=env | {"HF_TOKEN": "hf_ada"})

        for path in [
            str(private_file),
            "~/x",
            "../x",
            "data/*/*",
            "s3://b/x",
            "http://127.0.0.1:1/x",
        ]:
            assert "may name only" in join(change_recipe(data={"train": [path]})).wait_for_exit(2)
        assert "may name only" in join(
            change_recipe(data={"validation": {"v": str(private_file)}})
        ).wait_for_exit(2)
        for name in [
            f"model/../../../{forbidden_path.name}",
            str(forbidden_path),
            "data/1/a.INDEX",
            "data/../x",
        ]:
            assert "not a valid name for a bundled file" in join(bundle_file(name)).wait_for_exit(2)
        assert "start.from" in join(
            change_recipe(start={"from": str(forbidden_path)})
        ).wait_for_exit(2)
        assert "is not a valid HOST:PORT" in join(
            lambda invitation: invitation.update(peers=["127.0.0.1:1#a=b"])
        ).wait_for_exit(2)
        join(change_recipe(data={"train": ["hf://datasets/a/private/x.txt"]})).wait_for_exit(2)
        assert requests and not any(token for _, token in requests)

        # Per-peer options in an invitation are ignored.
        host = swarm.host("swarm.wait_for=2")
        ada = join(
            change_recipe(
                output=str(forbidden_path),
                tokenizer=str(forbidden_path),
                model={"from": str(forbidden_path)},
                parallel={"hosts": ["trap"]},
                swarm={"listen": "127.0.0.1:1", "invitation": str(forbidden_path)},
            )
        )
        assert "outbound connections only" in ada.wait_for_exit()
        host.wait_for_exit()
    assert "trap" not in (ada.output / "recipe.yaml").read_text()
    assert not forbidden_path.exists()


def test_invalid_settings_are_rejected(training_run):
    def get_init_error(*settings, listen="127.0.0.1:1"):
        arguments = [
            training_run.directory / "new",
            "--recipe",
            training_run.recipe,
            "--listen",
            listen,
            *settings,
        ]
        return run_program("swarm", "init", *arguments, status=2).stderr

    assert "set swarm.announce" in get_init_error(listen="0.0.0.0:7000")
    assert "not a valid HOST:PORT" in get_init_error(listen="7000")
    assert "plateau" in get_init_error("schedule.name=plateau")
    assert "does not divide" in get_init_error("swarm={mode: diloco, fragments: 3}")
    assert "no effect" in get_init_error("swarm.inner_steps=5")
    assert "https:// or hf://" in get_init_error("data.train=http://127.0.0.1:1/a.txt")
    login_error = get_init_error("data.train=https://ada:secret@127.0.0.1:1/a.txt")
    assert "contains a login" in login_error and "secret" not in login_error

    training_run.train()
    with Swarm(training_run, name="new") as swarm:
        assert "is in use" in get_init_error()
        assert (
            "is not a valid name"
            in run_program("swarm", "invite", swarm.directory, "../a", status=2).stderr
        )
        invitation = swarm.invite("ada")
        invitation.write_bytes(b"\xef\xbb\xbf" + invitation.read_bytes().replace(b"\n", b"\r\n"))
        other = training_run.directory / "other.txt"
        other.write_text("other text " * 99)
        for setting, message in [
            ("optimizer.lr=1", "the same for the whole swarm"),
            ("train.steps=9", "the same for the whole swarm"),
            (f"data.train={other}", "differs from the swarm's training data"),
            (f"output={training_run.output}", "does not belong to this swarm"),
            ("swarm.role=auxiliary", "must listen"),
        ]:
            assert message in swarm.start("join", invitation, "ada", setting).wait_for_exit(2)
        assert "is not an invitation" in swarm.start(
            "join", training_run.config, "ada"
        ).wait_for_exit(2)


@pytest.mark.parametrize("command", ["host", "revoke"])
def test_a_directory_without_a_swarm_is_reported(training_run, command):
    extra_arguments = ["ada"] if command == "revoke" else []
    assert (
        "swarm init"
        in run_program("swarm", command, training_run.directory, *extra_arguments, status=2).stderr
    )
