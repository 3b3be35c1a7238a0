# Source this from the repository's root. It makes and activates the virtualenv for tests and
# benchmarks. torch takes gigabytes, so all checkouts share one, in the user's cache folder.

venv=${XDG_CACHE_HOME:-$HOME/.cache}/ringfeed-dev/venv
if ! cmp -s tests/requirements.txt "$venv/requirements.txt"; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-compile -r tests/requirements.txt
    cp tests/requirements.txt "$venv/requirements.txt"
fi
source "$venv/bin/activate"
# Most tests start a Python process, and importing torch without cached bytecode takes seconds.
unset PYTHONDONTWRITEBYTECODE

# Builds the wheel, and makes `import ringfeed` and the `ringfeed` command use it. It is installed
# inside this checkout, so that checkouts do not replace each other's. Arguments go to maturin
# in place of `--release`.
install_ringfeed() {
    local out=$PWD/target/python
    rm -rf "$out"
    maturin build --quiet "${@:---release}" --locked --compatibility linux --out "$out/wheel"
    pip install --quiet --disable-pip-version-check --no-deps --target "$out/site" "$out"/wheel/*.whl
    export PYTHONPATH=$out/site PATH=$out/site/bin:$PATH
}
