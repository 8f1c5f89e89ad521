//! Every core-second gets its part, and the advice names the code that loses it.
//!
//! `cargo xtask bench accuracy` holds the same program to three points over longer runs.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{BpfObject, descendants, need_root};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Route, Suite, cmd, need};
use nix::sys::signal::{Signal, killpg};
use serde_json::Value;

/// The error of a part after two seconds is a few points. The faults that these tests look for are
/// off by thirty or more.
const TOLERANCE: f64 = 0.15;
const PARTS: [&str; 7] = ["compute", "mpi", "thread_idle", "io", "device", "sleep", "starved"];

pub fn register(suite: &mut Suite) {
    for route in [Route::Ebpf, Route::Pmpi, Route::Sample] {
        suite.test(format!("a_mix::{route}"), move |rig| a_mix(rig, route));
    }
    for (runtime, policy) in
        ["gomp", "omp", "iomp5"].into_iter().flat_map(|it| [(it, "active"), (it, "passive")])
    {
        suite.test(format!("openmp::{runtime}::{policy}"), move |rig| openmp(rig, runtime, policy));
    }
    for runtime in ["gomp", "iomp5"] {
        suite.test(format!("linked_openmp::{runtime}"), move |rig| linked_openmp(rig, runtime));
        suite.test(format!("stripped_openmp::{runtime}"), move |rig| stripped_openmp(rig, runtime));
    }
    suite.test("a_pool_of_threads", |rig| advised(rig, "pool:100", "idle_threads").map(drop));
    suite.test("opencl", |rig| advised(rig, "compute:50 opencl:100", "device").map(drop));
    suite.test("cuda_and_hip_stubs", gpu_stubs);
    suite
        .test("a_runtime_loaded_late::spins", |rig| loaded_late(rig, "cudaDeviceSynchronize", 400));
    // Readings can be a second apart, so a shorter sleep could fall between two and go unseen.
    suite.test("a_runtime_loaded_late::sleeps", |rig| {
        loaded_late(rig, "hipStreamSynchronize", 1200)
    });
    suite.test("an_ordinary_user", ordinary_user);
    suite.test("without_perf_events_nothing_is_useful", without_perf_events);
    suite.test("a_slow_function_is_named", slow_function);
    suite.test("a_busy_neighbour_is_blamed_on_the_core", busy_neighbour);
    suite.test("threads_on_one_core", threads_on_one_core);
    suite.test("short_regions::sampled_by_cpu", |rig| short_regions(rig, true));
    suite.test("short_regions::sampled_on_request", |rig| short_regions(rig, false));
    suite.test("unused_cores_of_a_slurm_job", unused_cores);
    suite.test("a_stop_is_neither_useful_nor_lost", stopped);
    suite.test("a_parent_is_judged_with_its_children", spawned);
    suite.test("serial_code_below_a_large_frame", deep_serial_code);
    for route in [Route::Ebpf, Route::Pmpi] {
        suite.test(format!("an_operator_is_no_hot_function::{route}"), move |rig| {
            operator(rig, route)
        });
        suite.test(format!("a_wait_is_found_behind_a_wrapper::{route}"), move |rig| {
            wrapped(rig, route)
        });
    }
}

/// `parts.c` for two seconds, on unbound ranks.
fn parts(rig: &Rig, ranks: u32, phases: &str) -> Result<Cmd> {
    parts_for(rig, ranks, 2, phases)
}

fn parts_for(rig: &Rig, ranks: u32, seconds: u32, phases: &str) -> Result<Cmd> {
    let program = Mpi::Mpich.compile(rig, "parts.c", &["-g", "-fopenmp", "-ldl"])?;
    Ok(Mpi::Mpich.launcher_of(rig, ranks)?.arg(program).arg(seconds).args(phases.split(' ')))
}

/// A job's report, with what its program printed.
struct Measured {
    job: Value,
    printed: String,
    summary: String,
}

impl Measured {
    fn of(rig: &Rig, route: Route, command: &Cmd) -> Result<Self> {
        route.need()?;
        Self::under(rig, rig.lockstep("run")?.arg("--probe").arg(route), command)
    }

    fn under(rig: &Rig, lockstep: Cmd, command: &Cmd) -> Result<Self> {
        let output = rig.run(&lockstep.arg("--").running(command))?.succeeded()?;
        Self::read(rig, output.stdout, output.stderr)
    }

    fn read(rig: &Rig, printed: String, summary: String) -> Result<Self> {
        let job = serde_json::from_str::<Value>(&rig.read("report.json")?)?["jobs"][0].take();
        Ok(Self { job, printed, summary })
    }

    fn own(&self, name: &str) -> Result<f64> {
        let value =
            self.printed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        Ok(value.with_context(|| format!("no {name} in {}", self.printed))?.parse()?)
    }

    fn number(&self, pointer: &str) -> Result<f64> {
        self.job
            .pointer(pointer)
            .and_then(Value::as_f64)
            .with_context(|| format!("no {pointer} in {}", self.job))
    }

    fn ensure_near(&self, pointer: &str, truth: f64) -> Result<()> {
        let found = self.number(pointer)?;
        ensure!(
            (found - truth).abs() < TOLERANCE,
            "{pointer} is {found}, not {truth}: {}",
            self.summary
        );
        Ok(())
    }

    /// Checks a job of one rank against its own clocks. Those cannot see a waiting thread stand in
    /// line, so on a busy machine the report has more of that and less waiting.
    fn ensure_parts(&self) -> Result<()> {
        let unseen = (self.number("/time/starved")? - self.own("starved_0")?).max(0.0);
        let unseen = unseen.min(self.own("thread_idle_0")?);
        for part in PARTS {
            let moved = match part {
                "starved" => unseen,
                "thread_idle" => -unseen,
                _ => 0.0,
            };
            self.ensure_near(&format!("/time/{part}"), self.own(&format!("{part}_0"))? + moved)?;
        }
        let shares = self.job["time"].as_object().context("no time")?.values();
        ensure!((shares.filter_map(Value::as_f64).sum::<f64>() - 1.0).abs() < 1e-9);
        self.ensure_near("/useful", self.own("compute_0")?)
    }

    fn advice(&self, problem: &str) -> Result<&Value> {
        let mut all = self.job["advice"].as_array().into_iter().flatten();
        all.find(|it| it["problem"] == problem)
            .with_context(|| format!("no {problem}: {}", self.summary))
    }
}

fn advised(rig: &Rig, phases: &str, problem: &str) -> Result<Measured> {
    let run = Measured::of(rig, Route::best(), &parts(rig, 1, phases)?)?;
    run.ensure_parts()?;
    run.advice(problem)?;
    Ok(run)
}

fn a_mix(rig: &Rig, route: Route) -> Result<()> {
    let run =
        Measured::of(rig, route, &parts(rig, 1, "compute:150 sleep:150 synced:100 buffered:100")?)?;
    run.ensure_parts()?;
    ensure!(run.advice("io")?["function"] == "save" && run.advice("sleep").is_ok());
    ensure!(run.job["hotspots"][0]["function"] == "common_work", "{}", run.job["hotspots"]);
    ensure!(
        run.job["hotspots"][0]["object"] == "parts" && run.job["ranks"][0]["program"] == "parts"
    );
    ensure!(run.job["mpi_version"].as_str().is_some_and(|it| it.starts_with("MPICH ")));
    ensure!(run.job["cores"] == 1 && run.number("/ranks/0/peak_rss_bytes")? > 1e6);
    // The sampler alone does not see the rank finish, and so has its files' last reading from before.
    let written = run.number("/ranks/0/files/written_bytes")? / run.own("written_0")?;
    let is_lower_bound = run.job["ranks"][0]["files"]["at_least"] == true;
    ensure!(is_lower_bound || route != Route::Sample, "{}", run.job["ranks"][0]["files"]);
    ensure!(
        written <= 1.01 && (written > 0.95 || route == Route::Sample),
        "{written} of the bytes"
    );
    Ok(())
}

fn intel_openmp() -> Result<PathBuf> {
    let usual = || std::env::home_dir().unwrap_or_default().join(".cache/lockstep/intel-openmp");
    let package = std::env::var_os("LOCKSTEP_TEST_INTEL_OPENMP").map_or_else(usual, PathBuf::from);
    let library = package.join("lib/libiomp5.so");
    need(library.exists(), library.display()).map(|()| library)
}

/// Runs a program whose threads spin in a runtime that is in the program's own file.
fn with_linked_openmp(rig: &Rig, runtime: &str, flags: &[&str]) -> Result<Measured> {
    let archive = match runtime {
        "gomp" => "-l:libgomp.a".into(),
        _ => intel_openmp()?.with_extension("a").display().to_string(),
    };
    let flags = [flags, &["-fopenmp", "-Wl,--as-needed", &archive, "-ldl", "-lm"]].concat();
    let program = Mpi::Mpich.compile(rig, "parts.c", &flags)?;
    let job = Mpi::Mpich.launcher_of(rig, 1)?.args([&program, "2", "serial:200", "even:50"]);
    Measured::of(rig, Route::best(), &job.env("OMP_WAIT_POLICY", "active"))
}

fn linked_openmp(rig: &Rig, runtime: &str) -> Result<()> {
    let run = with_linked_openmp(rig, runtime, &[])?;
    run.ensure_parts()?;
    ensure!(run.advice("serial_code")?["function"] == "serial_work");
    Ok(())
}

fn stripped_openmp(rig: &Rig, runtime: &str) -> Result<()> {
    let run = with_linked_openmp(rig, runtime, &["-s"])?;
    ensure!(run.job["cores"] == 2 && run.summary.contains("Useful      ≥"), "{}", run.summary);
    run.ensure_near("/useful", run.own("compute_0")?)
}

fn openmp(rig: &Rig, runtime: &str, policy: &str) -> Result<()> {
    let library = match runtime {
        "gomp" => "libgomp.so.1".into(),
        "omp" => Mpi::system_library("libomp.so.5")?,
        _ => intel_openmp()?,
    };
    let with = |phases| {
        anyhow::Ok(
            parts(rig, 1, phases)?
                .env("LD_PRELOAD", library.display())
                .env("OMP_WAIT_POLICY", policy),
        )
    };
    let serial = Measured::of(rig, Route::best(), &with("serial:200 even:50")?)?;
    serial.ensure_parts()?;
    ensure!(serial.job["cores"] == 2 && serial.job["ranks"][0]["threads"] == 2);
    ensure!(serial.advice("serial_code")?["function"] == "serial_work");
    serial.ensure_near("/efficiency/omp_load_balance", 1.0)?;

    let uneven = Measured::of(rig, Route::best(), &with("uneven:100")?)?;
    uneven.ensure_parts()?;
    ensure!(uneven.advice("uneven_regions")?["function"] == "common_work");
    uneven.ensure_near("/efficiency/omp_serialization", 1.0)
}

fn gpu_stubs(rig: &Rig) -> Result<()> {
    let runtime = rig.compile_plain("gpu_stub.c", &["-shared", "-fPIC"])?;
    let with = |call| {
        let job = parts(rig, 1, "compute:50 stub:100")?.env("RUNTIME", &runtime).env("WAIT", call);
        Measured::of(rig, Route::best(), &job)
    };
    for call in ["cudaDeviceSynchronize", "hipStreamSynchronize"] {
        let run = with(call)?;
        run.ensure_parts()?;
        ensure!(run.advice("device")?["function"] == "wait_for_stub");
    }
    with("cudaLaunchKernel")?.ensure_near("/time/device", 0.0)
}

/// The only wait for the GPU begins with loading its runtime, long after the rank's start.
fn loaded_late(rig: &Rig, call: &str, wait_ms: u32) -> Result<()> {
    let runtime = rig.compile_plain("gpu_stub.c", &["-shared", "-fPIC"])?;
    let job = parts(rig, 1, &format!("compute:1100 stub:{wait_ms} compute:1100"))?;
    let run = Measured::of(rig, Route::best(), &job.env("RUNTIME", &runtime).env("WAIT", call))?;
    ensure!(run.number("/time/sleep")? == 0.0, "the wait passed for sleep: {}", run.summary);
    let found = run.number("/time/device")? / run.own("device_0")?;
    ensure!((found - 1.0).abs() < TOLERANCE, "{found} of the wait: {}", run.summary);
    ensure!(run.advice("device")?["function"] == "wait_for_stub");
    Ok(())
}

fn run_by(products: &Products) -> Cmd {
    products.lockstep("run").args(["--report", "report.json", "--probe", "pmpi"])
}

fn ordinary_user(rig: &Rig) -> Result<()> {
    let job = parts(rig, 1, "serial:100 even:100 sleep:100 synced:50 buffered:150")?;
    let run = Measured::under(rig, run_by(&Products::unprivileged(rig)?), &job)?;
    let paranoia: i32 =
        std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")?.trim().parse()?;
    if paranoia > 2 {
        return run.ensure_near("/useful", 0.0);
    }
    run.ensure_parts()?;
    ensure!(run.job["hotspots"][0]["function"] == "common_work", "{}", run.job["hotspots"]);
    Ok(())
}

fn without_perf_events(rig: &Rig) -> Result<()> {
    let confined = Products::built()?.under(cmd![rig.compile_plain("confine.c", &[])?, "no-perf"]);
    let run = Measured::under(rig, run_by(&confined), &parts(rig, 1, "compute:100 sleep:100")?)?;
    let words = Vec::from_iter(run.summary.split_whitespace()).join(" ");
    ensure!(
        run.job["useful"] == 0.0 && words.contains("perf events are forbidden"),
        "{}",
        run.summary
    );
    run.ensure_near("/time/unknown", run.own("compute_0")?)?;
    run.ensure_near("/time/sleep", run.own("sleep_0")?)
}

fn slow_function(rig: &Rig) -> Result<()> {
    let run = Measured::of(rig, Route::best(), &parts(rig, 2, "compute:60 skewed:100")?)?;
    let advice = run.advice("imbalance")?;
    ensure!(advice["function"] == "extra_work", "{advice}");
    let saving =
        advice["saving_s"].as_f64().context("no saving")? / run.number("/ranks/1/wall_s")?;
    ensure!((saving - 50.0 / 160.0).abs() < TOLERANCE, "{advice}");
    Ok(())
}

fn busy_neighbour(rig: &Rig) -> Result<()> {
    let cpus = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0))?;
    let mut allowed = (0..nix::sched::CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true));
    let (first, second) = allowed.next().zip(allowed.next()).context("it takes two CPUs")?;
    let _neighbour =
        rig.spawn(&cmd!["taskset", "-c", second, "sh", "-c", "while :; do :; done"])?;
    let job = parts(rig, 2, "counted:100")?.env("HYDRA_BINDING", format!("user:{first},{second}"));
    let run = Measured::of(rig, Route::best(), &job)?;
    ensure!(
        run.advice("busy_cores").is_ok() && run.advice("imbalance").is_err(),
        "{}",
        run.summary
    );
    run.ensure_near("/ranks/1/time/starved", run.own("starved_1")?)
}

fn threads_on_one_core(rig: &Rig) -> Result<()> {
    let job = parts(rig, 1, "even:100")?.env("HYDRA_BINDING", "hwthread");
    let run = Measured::of(rig, Route::best(), &job)?;
    ensure!(run.job["cores"] == 1 && run.job["ranks"][0]["threads"] == 2);
    ensure!(
        run.advice("crowded_threads")?["evidence"].as_str().is_some_and(|it| it.contains("idle"))
    );
    Ok(())
}

/// Two threads wake each other thousands of times a second, on the core that the observer has too.
/// Without BPF, no event of a CPU can be kept to the rank.
fn short_regions(rig: &Rig, has_bpf: bool) -> Result<()> {
    if has_bpf { Route::Ebpf } else { Route::Sample }.need()?;
    let mut wrapper = cmd!["taskset", "-c", "0"];
    if !has_bpf {
        wrapper = wrapper.arg(rig.compile_plain("confine.c", &[])?).arg("no-bpf");
    }
    let job = parts_for(rig, 1, 8, "uneven:0.2 serial:0.15")?.env("OMP_WAIT_POLICY", "passive");
    let observer = Products::built()?.under(wrapper).lockstep("run");
    let options = ["--probe", "sample", "--report", "report.json", "--"];
    let running = rig.spawn(&observer.args(options).running(&job))?;
    if has_bpf {
        // With `--probe sample`, the only BPF program is the filter of a CPU's samples.
        rig.until(|| Ok(descendants().into_iter().any(|it| !BpfObject::held_by(it).is_empty())))?;
    }
    let output = running.wait()?.succeeded()?;
    let run = Measured::read(rig, output.stdout, output.stderr)?;
    let share = |function| {
        let mut hotspots = run.job["hotspots"].as_array().into_iter().flatten();
        hotspots.find(|it| it["function"] == function).and_then(|it| it["share"].as_f64())
    };
    let [serial, common] = ["serial_work", "common_work"].map(|it| share(it).unwrap_or(0.0));
    let (found, truth) = (serial / (serial + common), 0.15 / (0.15 + 0.2 + 0.04));
    ensure!((found - truth).abs() < TOLERANCE, "{found}, not {truth}: {}", run.summary);
    Ok(())
}

fn unused_cores(rig: &Rig) -> Result<()> {
    let in_job =
        rig.lockstep("run")?.env("SLURM_JOB_ID", 7).env("SLURM_JOB_CPUS_PER_NODE", "4(x2)");
    let job = cmd!["env", "-u", "SLURM_JOB_ID"].running(&parts(rig, 1, "compute:100")?);
    let run = Measured::under(rig, in_job, &job)?;
    let cores = run.number("/cores")?;
    ensure!(cores == 8.0 || cores == 4.0, "{cores} cores, of one or two hardware threads");
    run.advice("unused_cores")?;
    run.ensure_near("/time/unused", 1.0 - 1.0 / cores)
}

fn stopped(rig: &Rig) -> Result<()> {
    need_root()?;
    let job = rig.job(Mpi::Mpich, "ring.c")?.arg("pause");
    let running = rig.spawn(&rig.lockstep("run")?.arg("--").running(&job.command()))?;
    job.wait_until_paused()?;
    sleep(Duration::from_secs(1));
    let signal =
        |signal| anyhow::Ok(job.pids()?.into_iter().try_for_each(|pid| killpg(pid, signal))?);
    signal(Signal::SIGSTOP)?;
    sleep(Duration::from_secs(3));
    signal(Signal::SIGCONT)?;
    job.release()?;
    let output = running.wait()?.succeeded()?;
    let run = Measured::read(rig, output.stdout, output.stderr)?;
    run.ensure_near("/time/stopped", 3.0 / run.number("/ranks/0/wall_s")?)
}

fn spawned(rig: &Rig) -> Result<()> {
    // Open MPI 4 connects a spawned world over TCP alone.
    let flags = "--allow-run-as-root --oversubscribe --bind-to none -n 1 --mca btl self,tcp --mca btl_tcp_if_include lo";
    let launcher = Mpi::OpenMpi.tool("mpirun")?.args(flags.split(' '));
    let job = rig.job(Mpi::OpenMpi, "spawner.c")?.launched_by(launcher);
    let run = Measured::of(rig, Route::best(), &job.command())?;
    run.ensure_near("/efficiency/load_balance", 0.5)?;
    ensure!(run.advice("imbalance")?["evidence"].as_str().is_some_and(|it| it.contains("spawned")));
    Ok(())
}

fn wrapped(rig: &Rig, route: Route) -> Result<()> {
    let program = Mpi::OpenMpi.compile(rig, "wrapped.F90", &["-g", "-O0"])?;
    let run = Measured::of(rig, route, &rig.job_of(Mpi::OpenMpi, cmd![program])?.command())?;
    let site = &run.job["ranks"][0]["call_sites"][0];
    ensure!(site["caller"] == "mp_sum" && site["callers"][0]["function"] == "slow_phase", "{site}");
    ensure!(run.advice("imbalance")?["function"] == "slow_phase");
    ensure!(run.summary.contains("mp_sum ← slow_phase"), "{}", run.summary);
    Ok(())
}

fn deep_serial_code(rig: &Rig) -> Result<()> {
    let job = parts(rig, 1, "serial:100 even:100")?.env("LARGE_FRAME", 1);
    Measured::of(rig, Route::best(), &job)?.ensure_near("/efficiency/omp_serialization", 0.75)
}

fn operator(rig: &Rig, route: Route) -> Result<()> {
    let run = Measured::of(rig, route, &rig.job(Mpi::OpenMpi, "deep.c")?.command())?;
    let hotspots = run.job["hotspots"].as_array().context("no hotspots")?;
    ensure!(hotspots.iter().all(|it| it["function"] != "add"), "{}", run.summary);
    ensure!(hotspots[0]["function"] == "compute", "{}", run.summary);
    run.ensure_near("/hotspots/0/share", run.number("/time/compute")?)
}
