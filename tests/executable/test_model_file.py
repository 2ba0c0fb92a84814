"""Reading model files: the stored one of version 1, and every way to spoil it."""

import contextlib
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkrun
from tests import fuzz_targets
from vkrun.executable import model_file, sizes, steps
from vkrun.runtime.launch.queue import LaunchQueue

STORED = Path(__file__).parent / "version1/model.vkrun"
WHOLE = STORED.read_bytes()
ODD_VALUES = [-1, 0, 1, 3, 99, 1 << 40, 1 << 70, 0.5, None, True, "", "{0.real}", "signed", []]
ODD_VALUES += [{"size": 0}, {"size": 3}, {"data": 0}, {"record": "GlobalPart"}, [[0, 1]], "arg3"]


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return data.getvalue()


def run_both(path, device):
    projected = vkrun.load(path, entry="project", device=device)(np.float32([[1, 0], [1, 1]]))
    x, total = np.float32([[1, 2, 3], [4, 5, 6]]), np.ones((2, 2), np.float32)
    vkrun.load(path, entry="accumulate", device=device)(x, total, 3, 10.0)
    return np.asarray(projected).tolist(), total.tolist()


def test_version_1_gives_its_results(each_device):
    assert run_both(STORED, each_device) == ([[7, 10], [22, 32]], [[41, 61], [101, 121]])


def test_a_weight_is_stored_once_and_aligned():
    weight = np.float32([1, 2, 3, 4]).tobytes()
    assert WHOLE.count(weight) == 1 and WHOLE.index(weight) % 16 == 0


def test_a_weight_that_was_edited_is_not_taken_for_the_loaded_original(device, tmp_path):
    weight, members = np.float32([1, 2, 3, 4]), members_of(WHOLE)
    [name] = [name for name, data in members.items() if data == weight.tobytes()]
    (edited := tmp_path / "edited.vkrun").write_bytes(zipped(members | {name: bytes(2 * weight)}))
    x = np.float32([[1, 0], [1, 1]])
    with vkrun.Device(device.engine.info.index) as fresh:
        alone = vkrun.load(edited, entry="project", device=fresh)(x)
    both = [vkrun.load(each, entry="project", device=device) for each in (STORED, edited)]
    assert both[0](x).tolist() != both[1](x).tolist() == alone.tolist()


def test_no_cut_file_is_accepted():
    assert fuzz_targets.model(WHOLE)
    assert not any(fuzz_targets.model(WHOLE[:length]) for length in range(0, len(WHOLE), 211))


@given(st.integers(0, len(WHOLE) - 1) | st.integers(-700, -1), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_no_member(position, change):
    data = bytearray(WHOLE)
    data[position] ^= change
    if fuzz_targets.model(bytes(data)):
        assert members_of(data) == members_of(WHOLE)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: zipped(x, zipfile.ZIP_DEFLATED), "is compressed"),
        (lambda x: zipped(x | {"model.json": '{"version": 2}'}), "version 2.*upgrade vkrun"),
        (
            lambda x: zipped({k: v[: 8 if "weights" in k else None] for k, v in x.items()}),
            "8 bytes",
        ),
        (lambda x: WHOLE.replace(np.float32([3, 4]).tobytes(), bytes(8)), "Bad CRC"),
        (lambda x: b"module {}", "no model file"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(driver, tmp_path, spoil, cause):
    (path := tmp_path / "bad.vkrun").write_bytes(spoil(members_of(WHOLE)))
    with pytest.raises(vkrun.InputError, match=f"bad.vkrun .*{cause}"):
        vkrun.load(path, entry="project")


def test_steps_that_are_wrong_only_together_cause_no_traceback(device, tmp_path):
    def project_after(*extra):
        with (path := tmp_path / "odd.vkrun").open("wb") as file:
            odd = executable._replace(steps=[*extra, *executable.steps])
            model_file.write(file, [(each, odd) for each in variants], model)
        vkrun.load(path, device=device)(x := np.float32([[1, 0], [1, 1]]), x)
        return x.tolist()

    with model_file.ModelFile(STORED) as model:
        variants = model.variants_of("project")
        executable = model.executable_of(variants[0])
        last = steps.dispatches_in(executable.steps)[-1]
        count, quotient = len(last.buffers), ("arith.floordivsi", *map(sizes.loop_index, (0, 1)))
        with pytest.raises(vkrun.InputError, match="an unknown buffer"):
            project_after(steps.Allocate(-9, 16), last._replace(buffers=[-9] * count))
        with pytest.raises(vkrun.InputError, match="not affine"):
            project_after(steps.RequireInside(sizes.apply(*quotient), [3, 3], 1, ""))
        false_copy = last._replace(buffers=[1] * count, copies=[0, 1])
        assert project_after(false_copy) == [[7, 10], [22, 32]]


def places_in(value):
    """Yield the container and the key of each value in some JSON."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_no_field_of_the_code_can_cause_more_than_an_error(driver, tmp_path, monkeypatch, data):
    """The file has right CRCs, and goes all the way to its launches, which are left out."""
    for name in "launch", "launch_sequence":
        monkeypatch.setattr(LaunchQueue, name, lambda *_: None)
    members = members_of(WHOLE)
    variants = json.loads(members["model.json"])["variants"]
    kind = (
        "cpu" if vkrun.load(STORED, entry="project").device.engine.quirks.runs_on_the_cpu else "gpu"
    )
    number = data.draw(st.sampled_from([n for n, x in enumerate(variants) if x["target"] == kind]))
    inner = members_of(members[f"variants/{number}"])
    part = data.draw(st.sampled_from(["record.json", "record.json", "sizes.json"]))
    places = [*places_in(plain := json.loads(inner[part]))]
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = data.draw(st.sampled_from(ODD_VALUES))
    members[f"variants/{number}"] = zipped(inner | {part: json.dumps(plain)})
    (tmp_path / "odd.vkrun").write_bytes(zipped(members))
    with contextlib.suppress(vkrun.Error):
        assert len(run_both(tmp_path / "odd.vkrun", None)) == 2
