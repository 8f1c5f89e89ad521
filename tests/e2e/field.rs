//! The agent under adverse conditions: dead file servers, greedy users, full buffers and a killed
//! guardian.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{descendants, frozen_by, is_guest, need_freezer};
use lockstep_tests::metrics::CALLS;
use lockstep_tests::{Ledger, Mpi, Products, Rig, Route, Suite, TestAgent, TestJob, cmd, need};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::corun::{FREEZERS, wait_until_frozen};

pub fn register(suite: &mut Suite) {
    suite.test("a_file_that_root_may_not_read", a_file_that_root_may_not_read);
    suite.test("a_dead_file_server_stalls_only_its_own_job", a_dead_file_server);
    suite.test("a_user_has_a_share_of_the_slots", a_user_has_a_share_of_the_slots);
    suite.test(
        "a_lost_event_is_counted_and_marked_inexact",
        a_lost_event_is_counted_and_marked_inexact,
    );
    suite.test("only_the_first_loss_of_a_cause_is_logged", only_the_first_loss_is_logged);
    // The test takes a CPU away from the whole machine.
    if is_guest() {
        suite.test("portable_a_cpu_that_comes_back_is_watched", a_cpu_that_comes_back_is_watched);
    }
    for freezer in FREEZERS {
        let name = format!("a_dead_guardian_is_replaced::{freezer}");
        suite.test(name, move |rig| a_dead_guardian_is_replaced(rig, freezer));
    }
}

fn a_cpu_that_comes_back_is_watched(rig: &Rig) -> Result<()> {
    let job =
        rig.job(Mpi::Mpich, "ring.c")?.arg("pause").launched_under(cmd!["taskset", "-c", "3"]);
    let route = if Route::best() == Route::Ebpf { Route::Ebpf } else { Route::Sample };
    let agent = TestAgent::start(rig, route)?;
    for state in ["0", "1"] {
        fs::write("/sys/devices/system/cpu/cpu3/online", state)?;
    }
    let launcher = rig.spawn(&job.command())?;
    job.wait_until_paused()?;
    agent.wait_for_ranks(2)?;
    job.release()?;
    launcher.wait()?.succeeded().map(drop)
}

/// Simulates a file server for one file, by fanotify: each `open` of the file blocks until it is
/// answered or this value is dropped.
struct Server(File);

impl Server {
    fn of(file: &Path) -> Result<Self> {
        let path = CString::new(file.as_os_str().as_bytes())?;
        let flags = libc::FAN_CLASS_CONTENT | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
        // SAFETY: the call takes two integers.
        let fd = unsafe { libc::fanotify_init(flags, (libc::O_RDONLY | libc::O_CLOEXEC) as u32) };
        need(fd >= 0, "fanotify")?;
        // SAFETY: the descriptor is new, and the path outlives the call.
        let (server, status) = unsafe {
            let (add, at) = (libc::FAN_MARK_ADD, libc::AT_FDCWD);
            let server = Self(File::from_raw_fd(fd));
            (server, libc::fanotify_mark(fd, add, libc::FAN_OPEN_PERM, at, path.as_ptr()))
        };
        need(status == 0, "fanotify's permission events")?;
        Ok(server)
    }

    /// Denies the pending `open` calls. `fanotify(7)` has the record layouts.
    fn refuse(&self) -> Result<()> {
        let mut event = [0; size_of::<libc::fanotify_event_metadata>()];
        while (&self.0).read_exact(&mut event).is_ok() {
            let fd = event[std::mem::offset_of!(libc::fanotify_event_metadata, fd)..].first_chunk();
            // SAFETY: the kernel has just given us this descriptor.
            let file = unsafe { OwnedFd::from_raw_fd(i32::from_ne_bytes(*fd.context("cut")?)) };
            let answer = [file.as_raw_fd().to_ne_bytes(), libc::FAN_DENY.to_ne_bytes()];
            (&self.0).write_all(answer.as_flattened())?;
        }
        Ok(())
    }
}

fn touch(rig: &Rig, name: &str) -> Result<()> {
    Ok(fs::write(rig.path(name), "")?)
}

fn ensure_unobserved(agent: &TestAgent, cause: &str, processes: u32) -> Result<()> {
    let metrics = agent.metrics()?;
    let listed: Vec<_> = metrics.named("lockstep_unobserved_processes").collect();
    let count = listed.iter().filter(|it| it.label("cause") == cause).map(|it| it.value);
    ensure!(count.sum::<f64>() == f64::from(processes), "{listed:?}");
    Ok(())
}

/// Runs another job, and checks that the agent exports all of its calls and no other job's.
fn ensure_another_is_counted(rig: &Rig, agent: &TestAgent) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "ring.c")?.named("other");
    rig.run(&job.command())?.succeeded()?;
    let made = [Ledger::counts(&job.ledgers()?)];
    rig.eventually(|| {
        let exported: Vec<_> = agent.metrics()?.by_job(CALLS).into_values().collect();
        ensure!(exported == made, "made {made:?}\nexported {exported:?}");
        Ok(())
    })
}

/// A running job with its own copy of the MPI library, and the simulated server of that file.
fn served_job(rig: &Rig) -> Result<(TestJob<'_>, Server)> {
    Route::Ebpf.need()?;
    let library = rig.path("libmpich.so.12");
    fs::copy(Mpi::system_library("libmpich.so.12")?, &library)?;
    let search = cmd!["env", format!("LD_LIBRARY_PATH={}", rig.path("").display())];
    let job = rig.job(Mpi::Mpich, "heartbeat.c")?.each_rank_under(search);
    rig.spawn(&job.command())?;
    job.wait_until_paused()?;
    Ok((job, Server::of(&library)?))
}

/// Root cannot read the job's library, as on an NFS mount with `root_squash`.
fn a_file_that_root_may_not_read(rig: &Rig) -> Result<()> {
    let (job, server) = served_job(rig)?;
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    rig.eventually(|| server.refuse().and_then(|()| ensure_unobserved(&agent, "unreadable", 2)))?;
    ensure!(agent.metrics()?.named(CALLS).count() == 0);
    job.release()?;
    rig.eventually(|| job.ledgers().map(drop))
}

fn a_dead_file_server(rig: &Rig) -> Result<()> {
    let (job, server) = served_job(rig)?;
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    ensure_another_is_counted(rig, &agent)?;
    rig.eventually(|| ensure_unobserved(&agent, "stalled", 2))?;
    drop(server);
    agent.wait_for_ranks(2)?;
    ensure_unobserved(&agent, "stalled", 0)?;
    job.release()?;
    rig.eventually(|| job.ledgers().map(drop))
}

/// One user gets at most 384 of the 512 slots.
fn a_user_has_a_share_of_the_slots(rig: &Rig) -> Result<()> {
    Route::Ebpf.need()?;
    let cpus = fs::read_to_string("/sys/devices/system/cpu/possible")?;
    let last: u32 = cpus.trim().rsplit(['-', ',']).next().unwrap_or_default().parse()?;
    need(last < 128, "a machine with no more than 128 CPUs")?;
    let crowd = cmd![rig.compile_plain("impostor.c", &["-pthread"])?, "crowd"];
    rig.spawn(&Products::unprivileged(rig)?.as_user(&crowd.env("PMI_RANK", 0)))?;
    rig.eventually(|| rig.read("ready"))?;
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    rig.eventually(|| ensure_unobserved(&agent, "limit", 400 - 384))?;
    // All of them end up with one link for calls, and one for the life cycle.
    rig.until(|| Ok(agent.metrics()?.sum("lockstep_links") == 2.0))?;
    ensure_another_is_counted(rig, &agent)?;
    touch(rig, "go")?;
    rig.until(|| Ok(agent.metrics()?.sum("lockstep_links") == 0.0))
}

/// The ring buffer is full when a thread makes its first call, so the agent never learns of that
/// thread's calls.
fn a_lost_event_is_counted_and_marked_inexact(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let rank = rig.spawn(&cmd![rig.compile_plain("impostor.c", &["-pthread"])?, "flood"])?;
    rig.until(|| Ok(agent.metrics()?.sum("lockstep_links") > 0.0))?;
    touch(rig, "start")?;
    rig.until(|| Ok(rig.path("ready").exists() && agent.metrics()?.sum(CALLS) == 1.0))?;
    agent.process.signal(Signal::SIGSTOP)?;
    rig.until(|| has_stopped(agent.process.pid()))?;
    touch(rig, "go")?;
    rank.wait()?.succeeded()?;
    agent.process.signal(Signal::SIGCONT)?;

    let metrics = agent.final_metrics(1)?;
    let mut losses = metrics.named("lockstep_lost_events_total");
    ensure!(losses.any(|it| it.label("cause") == "ring_full" && it.value > 0.0));
    let exact: Vec<_> = metrics.named("lockstep_mpi_exact").map(|it| it.value).collect();
    ensure!(metrics.sum(CALLS) == 1.0 && exact == [0.0], "one call of two passes for all");
    ensure_logged_once(rig, &agent, "ring_full")
}

/// 160 live threads call MPI, and a rank has slots for 128.
fn only_the_first_loss_is_logged(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let rank = rig.spawn(&cmd![rig.compile_plain("impostor.c", &["-pthread"])?, "threads"])?;
    rig.until(|| Ok(agent.metrics()?.sum("lockstep_links") > 0.0))?;
    touch(rig, "start")?;
    rank.wait()?.succeeded()?;

    let metrics = agent.final_metrics(1)?;
    let mut losses = metrics.named("lockstep_lost_events_total");
    ensure!(losses.any(|it| it.label("cause") == "no_thread_slot" && it.value > 1.0));
    ensure_logged_once(rig, &agent, "no_thread_slot")
}

/// Checks that the agent's log has one line about a first loss, and that it names this cause.
fn ensure_logged_once(rig: &Rig, agent: &TestAgent, cause: &str) -> Result<()> {
    rig.eventually(|| {
        let log = agent.process.stderr();
        ensure!(log.matches(&format!("first {cause} loss: ")).count() == 1, "{log}");
        ensure!(log.matches(" loss: ").count() == 1, "{log}");
        Ok(())
    })
}

/// Whether a signal has stopped every thread.
fn has_stopped(process: Pid) -> Result<bool> {
    let mut threads = fs::read_dir(format!("/proc/{process}/task"))?;
    threads.try_fold(true, |all, thread| {
        let id = thread?.file_name().to_string_lossy().parse()?;
        Ok(all && frozen_by(Pid::from_raw(id)).is_some())
    })
}

/// The new guardian is told of everything that the first one knew, so it thaws the jobs when
/// `corun` is killed.
fn a_dead_guardian_is_replaced(rig: &Rig, freezer: &str) -> Result<()> {
    need_freezer(freezer)?;
    let job = rig.job(Mpi::Mpich, "heartbeat.c")?;
    let jobs = ["first", "second"].map(|name| job.named(name));
    let corun = rig.lockstep("corun")?.args(["--policy", "gang", "--freezer", freezer]);
    let corun = rig.spawn(&corun.args(jobs.iter().map(TestJob::command)))?;
    jobs.iter().try_for_each(|job| wait_until_frozen(rig, job).map(drop))?;

    let is_guardian = |pid: &Pid| {
        fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"freeze-guardian\n")
    };
    let guardian = || descendants().into_iter().find(is_guardian).context("no guardian");
    kill(rig.eventually(guardian)?, Signal::SIGKILL)?;
    rig.until(|| Ok(corun.stderr().contains("has been replaced")))?;
    wait_until_frozen(rig, &jobs[0])?;
    corun.signal(Signal::SIGKILL)?;
    corun.wait()?;
    jobs.iter().try_for_each(TestJob::release)?;
    rig.ensure_nothing_left()?;
    jobs.iter().try_for_each(|job| job.ledgers().map(drop))
}
