"""A task's options, as a playbook has them and as words on a command line."""

import json


def as_words(task, options):
    words = [task]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if (task, name) in (("undo", "run"), ("apply", "file")):
            words.append(value)
        elif (task, name) == ("redis", "command"):
            words += value
        elif value is True:
            words.append(flag)
        elif name == "rules":
            words += [flag, json.dumps(value)]
        elif isinstance(value, dict):
            words += [word for setting, item in value.items() for word in (flag, f"{setting}={item}")]
        else:
            words += [word for item in (value if isinstance(value, list) else [value]) for word in (flag, item)]
    return words
