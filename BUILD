# The targets run on the Python on PATH, which must have the dependencies in pyproject.toml.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

# The compiled module for JPEGs, with the flags of setup.py, for the Python on PATH.
genrule(
    name = "native",
    srcs = glob(["tfinputs/dense/native/*"]),
    outs = ["tfinputs/dense/_native.so"],
    cmd = """cc -O3 -ffp-contract=off -shared -fPIC \
        $$([ $$(uname) = Darwin ] && echo -undefined dynamic_lookup) \
        -I"$$(python3 -c 'import sysconfig; print(sysconfig.get_paths()["include"])')" \
        $(location tfinputs/dense/native/module.c) -o $@""",
)

py_library(
    name = "tfinputs",
    srcs = glob(["tfinputs/**/*.py"]),
    data = [
        "tfinputs/py.typed",
        ":native",
    ],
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

# `//:recipes_test` runs a whole folder. `//...` runs one file of each, which takes a few minutes.
[
    py_test(
        name = subject + suffix,
        size = "large",
        srcs = ["tests/run_pytest.py"],
        args = ["tests/%s/%s" % (subject, file)],
        main = "tests/run_pytest.py",
        tags = [] if file else ["manual"],
        deps = [":tests_lib"],
    )
    for subject, short in {
        "cli": "test_main.py",
        "core": "test_input_fn.py",
        "hdf5": "test_layouts.py",
        "images": "test_compiled.py",
        "recipes": "test_resuming.py",
        "tfrecord": "test_files.py",
    }.items()
    for suffix, file in [
        ("_test", ""),
        ("_short_test", short),
    ]
]
