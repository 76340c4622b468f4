# The targets run on the Python on PATH, which must have the dependencies in pyproject.toml.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "tfinputs",
    srcs = glob(["tfinputs/**/*.py"]),
    data = ["tfinputs/py.typed"],
    imports = ["."],
)

py_binary(
    name = "tfinputs_cli",
    srcs = ["tfinputs/__main__.py"],
    main = "tfinputs/__main__.py",
    deps = [":tfinputs"],
)

py_library(
    name = "tests_lib",
    testonly = True,
    srcs = glob([
        "examples/*.py",
        "tests/**/*.py",
    ]),
    data = ["pyproject.toml"] + glob(["configs/*.toml"]),
    deps = [":tfinputs"],
)

[
    py_test(
        name = subject + "_test",
        size = "large",
        srcs = ["tests/run_pytest.py"],
        args = ["tests/" + subject],
        main = "tests/run_pytest.py",
        deps = [":tests_lib"],
    )
    for subject in [
        "core",
        "hdf5",
        "tfrecord",
    ]
]
