"""Damage to files: to their bytes, and to the fields of the formats that they are in."""

import json
import math
import struct

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper

INTEGERS = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, 8, 16, 33, -100, 255, 1000, 65536, 10**6]
INTEGERS += [2**24, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-40, 1e6, 1e30, -1e30, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", "int", "1st", "a b", "a-b", "a_b", '"', "'", "*/", "/*", "??/", "\\", "a\nb"]
TEXTS += ["\x00", "\x1b[2J", "\u202e", "名前", "../up", "/abs", "{0}", "%s", "</script>", "x" * 999]
SCHEMAS = onnx.defs.get_all_schemas()


def of_bytes(content, draw):
    content = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.randrange(len(content) + 1)
        match draw.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + draw.randint(1, 8)]
            case 2:
                content[at:at] = draw.randbytes(draw.randint(1, 8))
            case 3 | 4:
                at -= at % 4
                content[at : at + 4] = (draw.choice(INTEGERS) % 2**32).to_bytes(4, "little")
            case _ if at < len(content):
                content[at] ^= 1 << draw.randrange(8)
    return bytes(content)


def of_onnx(content, draw):
    """Mostly still a well-formed message, so that the damage gets past the parser."""
    if draw.random() < 0.15:
        return of_bytes(content, draw)
    model = onnx.ModelProto.FromString(content)
    changes = [_any_field] * 3 + [_attribute] * 4 + [_constant] * 3 + [_size, _size, _operator]
    for _ in range(draw.choice([1, 1, 1, 2, 3])):
        draw.choice([*changes, _wire, _rename, _retype])(model, draw)
    return model.SerializeToString()


def of_tflite(content, draw):
    if draw.random() < 0.3:
        return of_bytes(content, draw)
    model = schema.ModelT.InitFromPackedBuf(content)
    for _ in range(draw.choice([1, 1, 2])):
        fields, name = draw.choice(list(_fields(model)))
        fields[name] = _other_than(fields[name], draw)
    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), b"TFL3")
    except (TypeError, OverflowError, struct.error):
        return of_bytes(content, draw)
    return bytes(builder.Output())


def _fields(table):
    for name, value in vars(table).items():
        if value is not None:
            yield vars(table), name
        for part in value if isinstance(value, list) else [value]:
            if hasattr(part, "Pack"):
                yield from _fields(part)


def _other_than(value, draw):
    if isinstance(value, np.ndarray) and value.size and draw.random() < 0.7:
        is_words = value.dtype == np.uint8 and value.size % 4 == 0
        numbers = value.copy().view(np.int32 if is_words else value.dtype)
        choices = FLOATS if numbers.dtype.kind == "f" else INTEGERS
        numbers[draw.randrange(numbers.size)] = np.array(draw.choice(choices)).astype(numbers.dtype)
        return numbers.view(value.dtype)
    if isinstance(value, np.ndarray | list):
        return draw.choice([None, value[1:], value[:-1], value[::-1]])
    if isinstance(value, bytes):
        return draw.choice(TEXTS)
    if isinstance(value, int):
        return draw.choice([draw.randrange(8), draw.randrange(160), draw.choice(INTEGERS[:-5])])
    return draw.choice(FLOATS) if isinstance(value, float) else None


def of_json(content, draw):
    if draw.random() < 0.2:
        return of_bytes(content, draw)
    holder = [json.loads(content)]
    for _ in range(draw.choice([1, 1, 2])):
        parent, key = draw.choice(list(_places(holder)))
        if parent is not holder and draw.random() < 0.2:
            del parent[key]
            continue
        others = [place[each] for place, each in _places(holder)]
        odd = [None, True, [], {}, [parent[key]], 10**400]
        value = draw.choice(draw.choice([INTEGERS, FLOATS, TEXTS, others, odd]))
        parent[key] = json.loads(json.dumps(value))
    return json.dumps(holder[0]).encode()


def of_word(word, draw):
    """A word of a command line."""
    at = draw.randrange(len(word) + 1)
    marks = ["=", "..", "x", ",", "-", ".", "[", "]", "e9", "٣", "²", "9" * 5000, "[" * 5000]
    piece = str(draw.choice(draw.choice([INTEGERS, FLOATS, TEXTS, marks]))).replace("\x00", "")
    if draw.random() < 0.5:
        return "".join(word.rpartition("=")[:2]) + piece
    return word[:at] + piece + word[at + draw.randrange(2) :]


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])


def _messages(message, kind=object):
    found = [message] if isinstance(message, kind) else []
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if hasattr(value, "ListFields") else value:
                found += _messages(part, kind)
    return found


def _some(model, kind, draw):
    """If the model has none, the change goes to a spare one."""
    return draw.choice(_messages(model, kind) or [kind()])


def _value_for(field, draw):
    if field.type == field.TYPE_ENUM:
        return draw.choice(field.enum_type.values).number
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        return draw.choice(TEXTS).encode()
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return draw.choice(FLOATS)
    bound = 2**31 if field.type == field.TYPE_INT32 else 2**63
    least = 0 if field.type == field.TYPE_UINT64 else -bound
    return draw.choice([x for x in INTEGERS if least <= x < bound])


def _change(message, field, draw):
    value = getattr(message, field.name)
    is_message = field.type == field.TYPE_MESSAGE
    if draw.random() < 0.1 or (is_message and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, _value_for(field, draw))
    elif not value:
        value.add() if is_message else value.append(_value_for(field, draw))
    elif is_message or draw.random() < 0.3:
        at = draw.randrange(len(value))
        value.pop(at) if draw.random() < 0.5 else value.append(value[at])
    else:
        value[draw.randrange(len(value))] = _value_for(field, draw)


def _any_field(model, draw):
    message = draw.choice(_messages(model))
    present = [field for field, _ in message.ListFields()]
    fields = present if present and draw.random() < 0.8 else message.DESCRIPTOR.fields
    _change(message, draw.choice(list(fields)), draw)


def _attribute(model, draw):
    """Change one that the node has, or give it one that its operator may have."""
    node = _some(model, onnx.NodeProto, draw)
    schema = next((each for each in SCHEMAS if each.name == node.op_type), None)
    if schema and schema.attributes and (not node.attribute or draw.random() < 0.3):
        name = draw.choice(sorted(schema.attributes))
        if all(each.name != name for each in node.attribute):
            node.attribute.add(name=name, type=int(schema.attributes[name].type))
    if node.attribute:
        attribute = draw.choice(node.attribute)
        kind = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
        field = {"int": "i", "float": "f", "string": "s"}.get(kind, kind)
        if field in attribute.DESCRIPTOR.fields_by_name:
            _change(attribute, attribute.DESCRIPTOR.fields_by_name[field], draw)


def _constant(model, draw):
    tensor = _some(model, onnx.TensorProto, draw)
    try:
        array = numpy_helper.to_array(tensor).copy() if math.prod(tensor.dims) < 10**6 else None
        if draw.random() < 0.3:
            array = np.resize(array, [draw.randrange(4) for _ in range(draw.randrange(4))])
        else:
            numbers = INTEGERS if array.dtype.kind in "iu" else FLOATS
            with np.errstate(all="ignore"):
                array.flat[draw.randrange(array.size)] = np.array(draw.choice(numbers))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    except Exception:
        _any_field(model, draw)


def _size(model, draw):
    shape = draw.choice(model.graph.input or [onnx.ValueInfoProto()]).type.tensor_type.shape
    if shape.dim and draw.random() < 0.7:
        old, new = draw.choice(shape.dim).dim_value, draw.choice(INTEGERS)
        # Equal sizes change together, so that they still agree.
        for size in _messages(model, onnx.TensorShapeProto.Dimension):
            if size.dim_value == old:
                size.dim_value = new
    elif shape.dim and draw.random() < 0.5:
        del shape.dim[draw.randrange(len(shape.dim)) :]
    else:
        shape.dim.add(dim_value=draw.choice([0, 1, 2]))


def _operator(model, draw):
    if model.opset_import and draw.random() < 0.3:
        model.opset_import[0].version = draw.randint(1, 32)
    else:
        node, schema = _some(model, onnx.NodeProto, draw), draw.choice(SCHEMAS)
        node.op_type, node.domain = schema.name, schema.domain
        kept = [each for each in node.attribute if each.name in schema.attributes]
        node.ClearField("attribute")
        node.attribute.extend(kept)


def _names(model):
    nodes = _messages(model, onnx.NodeProto)
    return [name for node in nodes for name in (*node.input, *node.output)] or [""]


def _wire(model, draw):
    if inputs := _some(model, onnx.NodeProto, draw).input:
        inputs[draw.randrange(len(inputs))] = draw.choice(["", *_names(model)])


def _rename(model, draw):
    old, new = draw.choice(_names(model)), draw.choice(TEXTS)
    for node in _messages(model, onnx.NodeProto):
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
    for named in _messages(model, onnx.ValueInfoProto | onnx.TensorProto):
        named.name = new if named.name == old else named.name


def _retype(model, draw):
    old, new = _some(model, onnx.TypeProto.Tensor, draw).elem_type, draw.randint(1, 28)
    for declared in _messages(model, onnx.TypeProto.Tensor):
        declared.elem_type = new if declared.elem_type == old else declared.elem_type
