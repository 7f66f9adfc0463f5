"""What only a whole process shows: start-up, exit, signals, deadlocks and leaks."""

import pytest


def test_the_plugin_is_used_only_when_named(run_script):
    code = "import sys; print(jax.default_backend() != 'hlocc', 'hlocc' in sys.modules)"
    assert run_script(code, JAX_PLATFORMS="") == "True False\n"


def test_an_old_jax_gets_a_clear_message(run_script):
    code = """
    jax.__version__ = "0.4.30"
    try:
        jax.devices()
    except RuntimeError as error:
        print(error)
    """
    assert "needs JAX 0.11.2 or newer, and this is JAX 0.4.30" in run_script(code)


def test_unwinding_serialization_threads_and_exit(run_script, tmp_path):
    code = """
    import sys, threading
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    print(jax.default_backend(), jax.devices("cpu")[0].platform)
    f = jax.jit(lambda x: x + 1)

    try:  # an array and an executable are freed while an exception unwinds
        [f(1.0), jax.jit(lambda x: x * 3).lower(1.0).compile(), 1 / 0]
    except ZeroDivisionError:
        print("unwound")

    with jax.profiler.trace(sys.argv[1]):  # random.normal needs the newest StableHLO
        print(abs(float(jax.random.normal(jax.random.key(0), (10_000,)).std()) - 1) < 0.05)

    latest = [f(1.0)]
    def ask(method):
        for _ in range(2000):
            getattr(latest[0], method)()
            latest[0] = f(1.0)
    threads = [threading.Thread(target=ask, args=(m,)) for m in ("block_until_ready", "is_ready")]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    # Arrays, a view and executables are alive at exit.
    cycle = [f(2.0), np.asarray(f(3.0)), f]
    cycle.append(cycle)
    """
    assert run_script(code, tmp_path) == "hlocc cpu\nunwound\nTrue\n"


def test_ctrl_c(run_script):
    code = """
    import os, signal, threading
    from hlocc import driver

    def interrupted(action):
        try:
            action()
        except KeyboardInterrupt:
            return True

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    jax.devices()
    build = driver.compile_source
    driver.compile_source = lambda *args, **keywords: interrupt() or build(*args, **keywords)
    print(interrupted(lambda: jnp.ones(7) * 2))
    driver.compile_source = build

    spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * 1.0 + 1, x))
    spin(0.0), spin(0.0)
    threading.Timer(0.3, interrupt).start()
    print(interrupted(lambda: spin(1.0)))

    calls = []
    noted = jax.jit(lambda x: jax.debug.callback(lambda: calls.append(1) or interrupt()) or x)
    print(interrupted(lambda: noted(1.0)), len(calls))

    strided, f = np.ones((8, 8), np.float32).T[::2], jax.jit(lambda x: x + 1)
    def busy():
        while True:
            f(strided)
    f(strided)
    for _ in range(30):
        assert interrupted(lambda: threading.Timer(0.003, interrupt).start() or busy())
    print(jnp.ones(7).sum())
    """
    assert run_script(code).split() == ["True", "True", "True", "1", "7.0"]


def test_programs_run_on_the_emulator(run_script):
    code = """
    x = np.linspace(0, 1, 40, dtype=np.float32).reshape(5, 8)
    np.testing.assert_allclose(jax.jit(jax.nn.softmax)(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    try:
        [jax.device_put(x), 1 / 0]
    except ZeroDivisionError:
        print(jax.devices())
    import warnings
    warnings.showwarning = lambda message, *_: print(message)
    jax.jit(lambda x: jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device))(x)
    """
    output = run_script(code, HLOCC_TARGET="gfx942", HLOCC_DEVICE="emulator")
    assert "gfx942" in output and "ignores offloading" in output


@pytest.mark.slow
def test_a_gpus_events_complete_and_carry_faults(run_script):
    """The emulator is passed off as hardware, whose stream the plugin watches from a thread."""
    code = """
    import ctypes, os, threading
    from hlocc.pjrt import client

    gate, status, describe = threading.Event(), [0], client.Client._describe
    synchronize = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: gate.wait() and status[0])

    def as_hardware(self, number, device):
        record = describe(self, number, device)
        record.is_emulated = 0
        device.machine.gpu.synchronize_stream = ctypes.cast(synchronize, ctypes.c_void_p).value
        return record

    client.Client._describe = as_hardware
    f = jax.jit(lambda x: x + 1)
    gate.set()
    x = f(f(np.zeros(4, np.float32))).block_until_ready()
    gate.clear()
    y = f(x)
    print(y.is_ready())
    gate.set()
    print(y.block_until_ready().is_ready(), y)
    status[0] = 719
    z = f(y)
    try:
        z.block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print("error 719" in str(error), flush=True)
    os._exit(0)
    """
    output = run_script(code, HLOCC_TARGET="gfx942", HLOCC_DEVICE="emulator")
    assert output == "False\nTrue [3. 3. 3. 3.]\nTrue\n"


@pytest.mark.slow
def test_memory_stays_flat(run_script):
    code = """
    import gc
    f, x = jax.jit(lambda a, b: (a + b, a * b)), jnp.ones(100)

    def work(calls, sizes):
        for _ in range(calls):
            f(x, 2.0)[0].block_until_ready()
        for size in sizes:
            jax.jit(lambda a: a[:50] + size)(x)
        jax.clear_caches()
        gc.collect()
        pages = int(open("/proc/self/statm").read().split()[1])
        return pages * 4096, jax.devices()[0].memory_stats()["bytes_in_use"]

    before, after = work(5000, range(200)), work(100_000, range(200, 1200))
    print(after[0] - before[0], after[1] - before[1])
    """
    host, device = map(int, run_script(code).split())
    print(host, device)
    assert host < 16 << 20 and device == 0  # the host's share holds 1,000 entries of the cache in memory


def test_a_program_gets_the_cpu_devices_that_it_asks_jax_for(run_script):
    script = 'jax.config.update("jax_num_cpu_devices", 3); print(jax.default_backend(), jax.device_count())'
    assert run_script(script, HLOCC_TARGET="cpu", HLOCC_CPU_DEVICES="") == "hlocc 3\n"


def test_xlas_flag_for_cpu_devices(run_script):
    flags = "--xla_force_host_platform_device_count=2"
    assert (
        run_script("print(jax.device_count())", HLOCC_TARGET="cpu", HLOCC_CPU_DEVICES="", XLA_FLAGS=flags)
        == "2\n"
    )
