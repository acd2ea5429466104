"""Runs at fsspec URLs. S3 is a local moto server, behind a policy for each run's prefix."""

import re
from itertools import count

import pytest
from fsspec.asyn import sync_wrapper
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem
from werkzeug import Request, Response

import ray_dialog
from ray_dialog import RunError, UserError
from ray_dialog.storage import locks
from ray_dialog.storage.checkpoints import load_latest_checkpoint
from ray_dialog.storage.paths import (
    delete_file,
    list_directory,
    resolve_path,
    stage_read,
    write_text,
)
from ray_dialog.training.callbacks import TrainerCallback
from tests.chats import write_jsonl
from tests.helpers import CrashAfter, CrashError, assert_same_run, train_tiny
from tests.request_logs import make_complaints
from tests.searches import write_search

FREQUENT_CHECKPOINTS = "train.checkpoint_every=5"
_url_numbers = count()


def apply_prefix_policy(app):
    """In the bucket `runs`, allow only the keys and listings under team/N/, as IAM policies do.

    Without s3:ListBucket on the whole bucket, S3 may also answer 403 for a missing key.
    """

    def handle_request(environ, start_response):
        request = Request(environ)
        bucket, _, key = request.path[1:].partition("/")
        if bucket != "runs" or (request.method == "PUT" and not key) or "delete" in request.args:
            return app(environ, start_response)
        is_allowed = re.match(r"team/[^/]+/", key or request.args.get("prefix", ""))
        response = Response.from_app(app, environ) if is_allowed else None
        if response is None or response.status_code == 404:
            response = Response("<Error><Code>AccessDenied</Code></Error>", 403)
        return response(environ, start_response)

    return handle_request


@pytest.fixture(scope="module", autouse=True)
def _s3_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    server._server.app = apply_prefix_policy(server._server.app)
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr(locks, "RENEWAL_SECONDS", 0.1)
        for file_system_class in (S3FileSystem, *S3FileSystem.__subclasses__()):
            file_system_class.clear_instance_cache()  # a cached one has another server's port
        S3FileSystem().mkdir("runs")
        yield
    server.stop()


@pytest.fixture
def url():
    """Return a new run's URL, with characters that are special in a glob."""
    return f"s3://runs/team/lr=[{next(_url_numbers)}]*"


@pytest.fixture(scope="module")
def local_run(tmp_path_factory):
    """Return the directory and the result of an uninterrupted run on the local disk."""
    directory = tmp_path_factory.mktemp("local")
    return directory, train_tiny(directory, FREQUENT_CHECKPOINTS)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "memory"])
def test_a_run_at_a_url_resumes_evaluates_and_initializes_another(url, scheme, local_run, tmp_path):
    url = url.replace("s3", scheme)
    with pytest.raises(CrashError):
        train_tiny(url, FREQUENT_CHECKPOINTS, callback=CrashAfter(17))
    result, run = train_tiny(url, FREQUENT_CHECKPOINTS), resolve_path(url)
    assert_same_run(run, result, *local_run)
    names, local_names = ({path.name for path in root.iterdir()} for root in (run, local_run[0]))
    assert names ^ local_names == {".leases", ".lock", "recoveries.json"}
    assert ray_dialog.evaluate(url)["bleu"] == result["validation"]["bleu"]
    result_from_phi = train_tiny(tmp_path, f"model.init_from={url}/phi")
    assert result_from_phi["weights_sha256"] == result["weights_sha256"]


@pytest.mark.ray
def test_a_search_over_transcripts_runs_at_a_url_and_its_winner_responds(url, tmp_path):
    data_path = write_jsonl(tmp_path / "chats.jsonl", make_complaints(90))
    settings = {"data.task": "chat", "data.path": str(data_path), "train.epochs": 1}
    path = write_search(tmp_path, {"algorithm.mu": [1, 2]}, settings, search={"parallel": 1})
    result = ray_dialog.tune(path, out=url)
    assert (result["trials"], result["metric"]) == ({"finished": 2}, "successful_accuracy")
    assert "Each setting" in (resolve_path(url) / "report.html").read_text(encoding="utf-8")
    assert ray_dialog.load(url).respond([])["role"] == "assistant"


@pytest.mark.slow
def test_a_failed_upload_leaves_the_last_checkpoint_intact(url, local_run):
    put_file = S3FileSystem._put_file

    async def put_or_fail(self, source, destination, **options):
        if "step-000000010" in destination:
            await self._pipe_file(destination, b"partial")
            raise ConnectionResetError("Connection reset by peer")
        await put_file(self, source, destination, **options)

    run = resolve_path(url)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run.fs, "put_file", sync_wrapper(put_or_fail.__get__(run.fs), run.fs))
        with pytest.raises(RunError, match=r"A save failed.*step-000000010.*reset"):
            train_tiny(url, FREQUENT_CHECKPOINTS)
    assert 5 <= load_latest_checkpoint(run / "checkpoints").trainer_state.step < 10
    assert_same_run(run, train_tiny(url, FREQUENT_CHECKPOINTS), *local_run)


def test_files_are_written_and_deleted_by_their_literal_names(url):
    directory = resolve_path(url)
    for name in ("a", "[a]", "[a]"):
        write_text(directory / name, name)
    delete_file(directory / "[a]")
    assert [(path.name, path.read_text()) for path in list_directory(directory)] == [("a", "a")]
    with pytest.raises(FileNotFoundError):
        stage_read(directory / "[a]").__enter__()


def test_a_url_outside_the_permitted_prefix_is_rejected():
    with pytest.raises(UserError, match="Can't reach s3://runs/other/run"):
        train_tiny("s3://runs/other/run")


def test_a_leased_directory_is_rejected(url):
    with locks.lock_directory(resolve_path(url)), pytest.raises(UserError, match="Another process"):
        train_tiny(url)


def test_a_holder_whose_lease_expired_is_replaced_and_stops_writing(url, monkeypatch):
    class LeaseTaker(TrainerCallback):
        def on_step(self, record):
            if record["step"] == 1:
                with locks.lock_directory(resolve_path(url)):
                    pass

    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 3)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0)
    with pytest.raises(RunError, match="has taken over"):
        train_tiny(url, FREQUENT_CHECKPOINTS, callback=LeaseTaker())
    assert load_latest_checkpoint(resolve_path(url) / "checkpoints") is None


def test_only_one_of_two_racing_processes_acquires_an_expired_lease(url, monkeypatch):
    # Both list the leases before either creates one.
    monkeypatch.setattr(locks._Lease, "_find_latest_number", lambda self: 0)
    with locks.lock_directory(resolve_path(url)), pytest.raises(UserError, match="Another process"):
        locks.lock_directory(resolve_path(url)).__enter__()


def test_a_prefix_with_unrelated_files_is_rejected(url):
    (resolve_path(url) / "thesis.txt").write_text("unrelated")
    with pytest.raises(UserError, match=r"such as thesis\.txt"):
        train_tiny(url)


@pytest.mark.parametrize(
    ("misspelled_url", "message"),
    [("s3://rnus/a/b", "bucket does not exist"), ("s4://runs/a", "Can't reach")],
)
def test_a_misspelled_url_is_rejected_and_creates_no_bucket(misspelled_url, message):
    with pytest.raises(UserError, match=message):
        train_tiny(misspelled_url)
    assert S3FileSystem().ls("", refresh=True) == ["runs"]
