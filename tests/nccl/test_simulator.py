"""The behaviour of CUDA and NCCL that the simulated GPU must reproduce. The scripts contain most of the assertions."""

import subprocess

import pytest
from nccl_jobs import NCCL

HELPERS = """
    import ctypes, threading
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    import psutil
    driver = ctypes.CDLL("libcuda.so.1")
    def wait_until(condition):
        while not condition():
            time.sleep(0.01)
    def call_in_thread(function):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function).result()
    def query_default_stream(capture_mode=2):  # CU_STREAM_CAPTURE_MODE_RELAXED
        context = ctypes.c_void_p()
        assert driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(capture_mode))) == 0
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device.index) == 0
        assert driver.cuCtxSetCurrent(context) == 0
        status = driver.cuStreamQuery(None)
        driver.cuDevicePrimaryCtxRelease_v2(device.index)
        return status
    """


def start_script(nccl_jobs, body, rank_count=2, **options):
    script = nccl_jobs.write_script(NCCL, HELPERS, body, "dist.destroy_process_group()\n")
    return nccl_jobs.start(f"--nproc-per-node={rank_count}", script, **options)


def assert_success(job):
    assert job.wait().exit_code == 0, job.stdout + job.stderr


def test_ddp_trains_and_collectives_keep_their_order_across_streams_and_graph_replays(nccl_jobs):
    body = f"""
        assert torch.__version__.startswith("{".".join(map(str, nccl_jobs.torch_version))}.")
        run_step(create_ddp_model())
        first, second = (torch.tensor([value], device=device) for value in (1.0, 10.0))
        side_stream = torch.cuda.Stream()
        torch.cuda._sleep(10**9)
        dist.all_reduce(first)
        with torch.cuda.stream(side_stream):
            dist.all_reduce(second)
            assert second.item() == 20
        with torch.cuda.stream(torch.cuda.Stream()):
            assert first.item() == 2

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            dist.all_reduce(first)
        assert first.item() == 2
        graph.replay()
        graph.replay()
        assert first.item() == 8
        del graph
        """
    assert_success(start_script(nccl_jobs, body))


def test_an_unnamed_thread_spins_while_a_collective_is_pending(nccl_jobs):
    body = """
        def get_cpu_seconds():
            threads = [thread for thread in psutil.Process().threads() if thread.id != threading.get_native_id()]
            return {thread.id: thread.user_time + thread.system_time for thread in threads}
        def get_thread_name(thread_id):
            return Path(f"/proc/self/task/{thread_id}/comm").read_text()
        def find_busy_threads():
            return [key for key, seconds in get_cpu_seconds().items() if seconds - baseline.get(key, 0) > 0.3]

        total = torch.tensor([1.0], device=device)
        dist.all_reduce(total)
        total.item()
        if rank == 1:
            wait_until(Path("spinning").exists)
        baseline = get_cpu_seconds()
        dist.all_reduce(total)
        if rank == 0:
            wait_until(find_busy_threads)
            assert set(map(get_thread_name, find_busy_threads())) == {get_thread_name(os.getpid())}
            Path("spinning").touch()
        assert total.item() == 4
        """
    assert_success(start_script(nccl_jobs, body, env={"NCCL_SET_THREAD_NAME": "0"}))  # rankrun's default is 1


def test_the_first_transfer_blocks_the_host_in_nccl_group_end(nccl_jobs):
    body = """
        message = torch.tensor([float(rank)], device=device)
        if rank == 0:
            dist.send(message, 1)
            torch.cuda.synchronize()
            Path("pid.tmp").write_text(str(os.getpid()))
            Path("pid.tmp").rename("pid")
            dist.recv(message, 1)
            assert Path("resume").exists()
            assert message.item() == 7
        else:
            dist.recv(message, 0)
            wait_until(Path("resume").exists)
            dist.send(torch.tensor([7.0], device=device), 0)
            torch.cuda.synchronize()
        """
    job = start_script(nccl_jobs, body)
    pid_path = job.directory / "pid"
    job.wait_until(pid_path.exists)
    dump_command = [nccl_jobs.bin_directory / "py-spy", "dump", "--native", "--pid", pid_path.read_text()]
    job.wait_until(lambda: "ncclGroupEnd" in subprocess.run(dump_command, capture_output=True, text=True).stdout)
    (job.directory / "resume").touch()
    assert_success(job)


def test_the_driver_and_events_report_stream_activity_and_follow_capture_modes(nccl_jobs):
    body = """
        device_count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        assert driver.cuDeviceGetCount(ctypes.byref(device_count)) == 0
        assert device_count.value == torch.cuda.device_count()
        for index in range(device_count.value):
            assert driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_active)) == 0
            assert is_active.value == (index == device.index)

        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(4 * 10**9)
        end.record()
        assert call_in_thread(query_default_stream) == 600
        end.synchronize()
        assert call_in_thread(query_default_stream) == 0
        assert 1000 < start.elapsed_time(end) < 20000

        values = torch.ones(4, device=device)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            values += 1
            assert call_in_thread(query_default_stream) == 0
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                values += 1
                assert call_in_thread(lambda: query_default_stream(capture_mode=0)) == 900
        except RuntimeError as error:
            assert "previous error during capture" in str(error)
            os._exit(0)  # torch does not restore its state after a failed capture.
        sys.exit("a query in global capture mode did not invalidate the capture")
        """
    assert_success(start_script(nccl_jobs, body, rank_count=1))


@pytest.mark.parametrize(("launch_blocking", "expected_call"), [("0", "synchronize"), ("1", "cross_entropy")])
def test_a_device_side_assert_is_asynchronous_and_sticky(nccl_jobs, launch_blocking, expected_call):
    body = """
        logits = torch.ones(1, 4, device=device)
        valid_labels, invalid_labels = (torch.tensor([label], device=device) for label in (0, 9))
        nn.functional.cross_entropy(logits, valid_labels).item()
        torch.cuda._sleep(2 * 10**9)
        try:
            current_call = "cross_entropy"
            nn.functional.cross_entropy(logits, invalid_labels)
            current_call = "synchronize"
            torch.cuda.synchronize()
        except RuntimeError as error:
            assert "device-side assert triggered" in str(error)
            print(current_call, "failed with status", driver.cuStreamQuery(None), flush=True)
        os._exit(0)
        """
    variables = {
        "SIM_ASSERT_KERNEL": "nll_loss_forward",
        "SIM_ASSERT_LAUNCH": "2",
        "CUDA_LAUNCH_BLOCKING": launch_blocking,
    }
    job = start_script(nccl_jobs, body, rank_count=1, env=variables)
    assert_success(job)
    assert f"{expected_call} failed with status 710" in job.stdout
    assert "Assertion `t >= 0 && t < n_classes` failed." in job.stderr


def test_communicator_creation_waits_for_the_slowest_rank(nccl_jobs):
    if not nccl_jobs.is_simulated:
        pytest.skip("SIM_COMM_INIT_MS has no effect on hardware")
    before_init = """
        import os, time, torch
        os.environ["SIM_COMM_INIT_MS"] = "3000" if os.environ["RANK"] == "1" else "0"
        start_time = time.monotonic()
        """
    after_init = """
        dist.all_reduce(torch.ones(1, device=device), async_op=True)
        assert time.monotonic() - start_time >= 3
        torch.cuda.synchronize()
        dist.destroy_process_group()
        """
    script = nccl_jobs.write_script(before_init, NCCL, after_init)
    assert_success(nccl_jobs.start("--nproc-per-node=2", script))
