"""Structure-aware mutation of a directory, given as a mapping from relative path to bytes."""

import copy
import json
import pickle
import re
from contextlib import suppress
from pathlib import PurePosixPath
from xml.etree import ElementTree

import yaml

NUMBERS = [0, 1, -1, 2, 3, 0.5, -0.0, 1e-9, 59, 81, 255, 2**14, 30_000, 2**31, 2**32, 2**63, 10**40]
NUMBERS += [1e18, -1e308, 1e308, 10**400, float("nan"), float("inf"), -float("inf")]
STRINGS = ["", " ", "0", "-1", "1e999", "nan", "cat", "a.jpg", "a", "val", "x/y/a.jpg", "\0", "\n"]
STRINGS += ["\ud800", "猫", "²", "٣", "a" * 5000, "9" * 5000, "a/" * 500, "C:\\a.jpg", "true", "."]
VALUES = [None, True, False, [], {}, [[]], [{}], [None], [[0, 0]], [0, 0, 0, 0], {"a": 1}]
VALUES += NUMBERS + STRINGS
DIRECTORIES = ["", "images", "labels", "train", "val/labels", "Annotations", "other"]
ENCODINGS = ["utf-16", "utf-8-sig", "utf-32", "cp1252", "utf-16-be"]
TOKEN = re.compile(rb"[\w.+-]+")


def mutate_files(files, paths, rng):
    """Return a copy of `files` with one to four mutations of those in `paths`."""
    files = dict(files)
    for _ in range(rng.choice([1, 1, 2, 3, 4])):
        path = rng.choice(paths)
        if rng.random() < 0.08:
            mutate_layout(files, path, rng)
        elif path in files:
            files[path] = mutate_content(files[path], PurePosixPath(path).suffix, rng)
    return files


def mutate_layout(files, path, rng):
    data, old = files.pop(path, b""), PurePosixPath(path)
    new = rng.choice(
        [
            PurePosixPath(rng.choice(DIRECTORIES), old.name),
            old.with_stem(rng.choice(["b", "val", "A", "classes"])),
            old.with_suffix(rng.choice([".txt", ".json", ".JPG", ".xml", ".yaml"])),
            old / "file",
        ]
    )
    for target in rng.choice([[], [new], [old, new]]):
        paths = map(PurePosixPath, files)
        if not any(target in other.parents or other in target.parents for other in paths):
            files[str(target)] = data


def mutate_content(data, suffix, rng):
    if rng.random() < 0.8 and suffix in STRUCTURED_MUTATORS:
        # An earlier mutation may have broken the syntax, or the value may not be serializable.
        with suppress(Exception):
            return STRUCTURED_MUTATORS[suffix](data, rng)
    return mutate_bytes(data, rng)


def mutate_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([1, 1, 2, 8, 64])
    mutations = [
        lambda: data[:start],
        lambda: data[:start] + data[end:],
        lambda: data[:start] + rng.randbytes(end - start) + data[end:],
        lambda: data[:start] + data[start:end] * rng.choice([2, 50, 2000]) + data[end:],
        lambda: data[:start] + rng.choice([b"[", b"<a>", b"# ", b"{", b"\n"]) * 1500 + data[start:],
        lambda: data.decode(errors="ignore").encode(rng.choice(ENCODINGS), "replace"),
    ]
    return rng.choice(mutations)()


def iter_slots(value):
    """Yield (container, key) for every node below `value`; of a long list, only the first few."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 6)):
            yield value, key
            yield from iter_slots(value[key])


def mutate_tree(value, rng):
    root = [value]
    slots = list(iter_slots(root))
    (container, key), (donor, donor_key) = rng.choice(slots), rng.choice(slots)
    node, donated = container[key], copy.deepcopy(donor[donor_key])
    operation = rng.randrange(9)
    if operation == 0 and container is not root:
        del container[key]
    elif operation == 1 and isinstance(container, list):
        container.insert(key, copy.deepcopy(node))
    elif operation == 1:
        container[donor_key if isinstance(donor_key, str) else rng.choice(STRINGS)] = donated
    elif operation == 2:
        container[key] = rng.choice([[node], [node] * 40, str(node), {"value": node}])
    elif operation == 3:
        container[key] = donated
    elif operation < 7 and isinstance(node, int | float):
        container[key] = rng.choice([node + 1, node - 1, -node, node * 400, rng.choice(NUMBERS)])
    elif operation < 7 and isinstance(node, str):
        container[key] = rng.choice([rng.choice(STRINGS), node[1:], node * 2, node.upper()])
    else:
        container[key] = copy.deepcopy(rng.choice(VALUES))
    return root[0]


def mutate_json(data, rng):
    return json.dumps(mutate_tree(json.loads(data), rng)).encode()


def mutate_json_lines(data, rng):
    lines = mutate_tree([json.loads(line) for line in data.splitlines()], rng)
    return "\n".join(map(json.dumps, lines)).encode()


def mutate_yaml(data, rng):
    return yaml.safe_dump(mutate_tree(yaml.safe_load(data), rng)).encode()


def mutate_pickle(data, rng):
    """Only unmodified seeds are loaded: a mutated pickle could exhaust this process's memory."""
    return pickle.dumps(mutate_tree(copy.deepcopy(PICKLED_VALUES[data]), rng), rng.randrange(6))


def dump_pickle_seed(value):
    PICKLED_VALUES[data := pickle.dumps(value, 2)] = value
    return data


def mutate_tokens(data, rng):
    tokens = list(TOKEN.finditer(data))
    token = rng.choice(tokens)
    value = str(rng.choice(NUMBERS + STRINGS)).encode(errors="surrogatepass")
    new = rng.choice([value, value, b"", rng.choice(tokens)[0], b" ".join([token[0]] * 3)])
    return data[: token.start()] + new + data[token.end() :]


def mutate_xml(data, rng):
    root = ElementTree.fromstring(data)
    pairs = [(parent, child) for parent in root.iter() for child in parent]
    (parent, element), (_, donor) = rng.choice(pairs), rng.choice(pairs)
    value, operation = str(rng.choice(NUMBERS + STRINGS)), rng.randrange(8)
    if operation == 0:
        parent.remove(element)
    elif operation == 1:
        parent.append(copy.deepcopy(donor))
    elif operation == 2:
        element.tag = donor.tag
    elif operation == 3:
        return mutate_tokens(data, rng)
    elif not element.attrib:
        element.text = value
    elif operation == 4:
        del element.attrib[rng.choice(list(element.attrib))]
    else:
        element.set(rng.choice([*element.attrib, *donor.attrib]), value)
    return ElementTree.tostring(root)


PICKLED_VALUES = {}
STRUCTURED_MUTATORS = {
    ".json": mutate_json,
    ".jsonl": mutate_json_lines,
    ".yaml": mutate_yaml,
    ".xml": mutate_xml,
    ".p": mutate_pickle,
    ".txt": mutate_tokens,
    ".data": mutate_tokens,
}
