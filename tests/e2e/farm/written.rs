//! A farm runs each command exactly as written, and marks a task as done only when it is.

use std::fs;

use anyhow::{Result, ensure};
use lockstep_tests::host::need_root;
use lockstep_tests::{Mpi, Rig, Suite, cmd};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::ranks::{library, values};
use super::support::{ensure_tasks, ensure_words, farm, need_two_cpus, script_farm};

pub fn register(suite: &mut Suite) {
    suite.test("arguments_arrive_as_written", arguments);
    suite.test("a_background_line_is_refused", background);
    suite.test("a_task_ends_with_its_last_process", last_process);
    suite.test("a_killed_worker_leaves_no_task", killed_worker);
    suite.test("tasks_of_another_program_run_again", another_program);
    suite.test("a_rerun_keeps_the_failed_log", failed_log);
    suite.test("inherited_threads_fit_the_cores", threads);
    suite.test("hydra_gets_no_option_for_srun_and_no_foreign_gpu", across_nodes);
    for (mode, mpi) in [("mpi", Mpi::OpenMpi), ("split", Mpi::Mpich)] {
        suite.test(format!("{mode}::ranks_leave_nothing"), move |rig| ranks(rig, mode, mpi));
    }
}

fn log(rig: &Rig, name: &str) -> Result<String> {
    rig.read(&format!("out/per_job_logs/{name}"))
}

fn write_script(rig: &Rig, path: &str, text: &str) -> Result<()> {
    let write = r#"mkdir -p "$(dirname $0)"; printf '#!/bin/sh\n%s\n' "$1" >$0; chmod +x $0"#;
    rig.run(&cmd!["sh", "-ec", write, path, text])?.succeeded().map(drop)
}

fn arguments(rig: &Rig) -> Result<()> {
    let tasks = r#"a 1 1 --out run#1.dat --seed 7
        b 1 1 --in file:///data/x.h5#group2   # only this is a comment
        c 1 1 "My  Data/run 1.dat"
        d 1 1 'file:///q?x=1&y=2' '# no comment'"#;
    rig.run(&script_farm(rig, &[], r#"printf '[%s]' "$@""#, tasks)?)?.succeeded()?;
    for (id, expected) in [
        ("a", "[--out][run#1.dat][--seed][7]"),
        ("b", "[--in][file:///data/x.h5#group2]"),
        ("c", "[My  Data/run 1.dat]"),
        ("d", "[file:///q?x=1&y=2][# no comment]"),
    ] {
        let found = log(rig, &format!("{id}_out.txt"))?;
        ensure!(found == expected, "{id} got {found}");
    }
    Ok(())
}

fn background(rig: &Rig) -> Result<()> {
    let tasks = "a 1 1 ran\nd 1 1 file:///q?x=1&y=2\ne 1 1 --seed 7 &\n";
    for flags in [&[][..], &["--check"]] {
        let output = rig.run(&farm(rig, flags, "touch", tasks)?)?.exited(125)?;
        output
            .said(&["tasks:2: the &"])?
            .said(&["'file:///q?x=1&y=2'"])?
            .said(&["tasks:3: the &"])?;
    }
    ensure!(!rig.path("ran").exists());
    Ok(())
}

/// On one core, the second task starts only once the first is done.
fn last_process(rig: &Rig) -> Result<()> {
    let script = "case $1 in
        first) setsid env -i sh -c 'sleep 0.5; touch written' & ;;
        second) test -e written ;; esac";
    fs::write(rig.path("task.sh"), script)?;
    let tasks = "a 1 9 first\nb 1 1 second\n";
    rig.run(&farm(rig, &["--cores", "1"], "sh task.sh", tasks)?)?.succeeded()?;
    rig.ensure_nothing_left()
}

fn killed_worker(rig: &Rig) -> Result<()> {
    let script = "setsid sleep 600 & cut -d' ' -f4 /proc/$PPID/stat >worker; wait";
    let running = rig.spawn(&script_farm(rig, &[], script, "a 1 1\n")?)?;
    let worker = rig.eventually(|| Ok(rig.read("worker")?.trim().parse()?))?;
    kill(Pid::from_raw(worker), Signal::SIGKILL)?;
    running.wait()?.exited(75)?;
    rig.ensure_nothing_left()
}

fn another_program(rig: &Rig) -> Result<()> {
    for version in ["v1", "v2", "v3"] {
        write_script(rig, &format!("{version}/app"), &format!("echo {version} | tee -a ran"))?;
    }
    let run = |flags, program: &str| rig.run(&farm(rig, flags, program, "a 1 1\n")?)?.succeeded();
    run(&[], "v1/app")?;
    run(&[], &rig.path("v1/app").display().to_string())?;
    ensure_words(rig, "ran", "v1")?;
    run(&[], "v2/app")?.said(&["1 task will run again"])?;
    run(&[], "./v2/app")?;
    run(&["--same-program"], "v3/app")?;
    ensure_words(rig, "ran", "v1 v2")?;
    ensure!(log(rig, "a_out.txt")? == "v2\n");

    // The same command line now resolves to another program, as after `module load`.
    for program in ["env A=1 app", "$VERSION/app -v", "sh ~/app"] {
        fs::write(rig.path("ran"), "")?;
        for version in ["v1", "v1", "v2"] {
            let directory = rig.path(version).display().to_string();
            let farm = farm(rig, &[], program, "b 1 1\n")?
                .env("VERSION", &directory)
                .env("HOME", &directory);
            rig.run(&farm.env("PATH", format!("{directory}:/usr/bin:/bin")))?.succeeded()?;
        }
        ensure_words(rig, "ran", "v1 v2")?;
    }
    rig.run(&farm(rig, &[], "v1/app # old", "c 1 1\n")?)?.exited(125)?.said(&["a comment"])?;
    Ok(())
}

fn failed_log(rig: &Rig) -> Result<()> {
    let script = "echo run >>ran; wc -l <ran >&2; test $(wc -l <ran) = 3";
    let farm = script_farm(rig, &[], script, "a 1 1\n")?;
    for code in [1, 1, 0] {
        rig.run(&farm)?.exited(code)?;
    }
    let logs = ["a_err.txt.1", "a_err.txt.2", "a_err.txt"].map(|name| log(rig, name));
    ensure!(logs.into_iter().collect::<Result<String>>()? == "1\n2\n3\n");
    Ok(())
}

fn threads(rig: &Rig) -> Result<()> {
    need_two_cpus()?;
    let script = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS ${OPENBLAS_NUM_THREADS-unset}";
    let farm = script_farm(rig, &[], script, "one 1 1\ntwo 2 1\n")?;
    rig.run(&farm.env("OMP_NUM_THREADS", 64).env("MKL_NUM_THREADS", 1))?.succeeded()?;
    ensure!(log(rig, "one_out.txt")? + &log(rig, "two_out.txt")? == "1 1 unset\n2 1 unset\n");
    Ok(())
}

/// Every node is this machine, and the test's `rsh` is as strict as ssh about options and
/// variables.
fn across_nodes(rig: &Rig) -> Result<()> {
    need_root()?;
    let rsh = r#"case $1 in -x) shift ;; esac; case $1 in -*) exit 255 ;; esac; node=$1; shift
        exec env -i PATH="$PATH" CUDA_VISIBLE_DEVICES=$node SLINGSHOT_VNIS=$node sh -c "$*""#;
    write_script(rig, "rsh", rsh)?;
    let show = "echo seen=$CUDA_VISIBLE_DEVICES,$SLINGSHOT_VNIS,$MV2_ENABLE_AFFINITY,$OWN";
    write_script(rig, "show", show)?;
    // Use addresses, since Hydra would try to resolve names.
    fs::write(rig.path("nodes"), "127.0.0.1 slots=1\n192.0.2.2 slots=1\n")?;
    let flags = ["--mode", "mpi", "--nodefile", "nodes", "--rsh", "./rsh", "--mpirun"];
    let mpirun = Mpi::Mpich.tool("mpirun")?.to_string();
    let farm = farm(rig, &[&flags[..], &[&mpirun]].concat(), "./show", "a 2 1\n")?
        .env("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher")
        .env("HYDRA_BOOTSTRAP", "slurm")
        .env("CUDA_VISIBLE_DEVICES", "login")
        .env("SLINGSHOT_VNIS", "login")
        .env("OWN", "mine");
    let alone = farm.after("hostname localhost; ip link set lo up");
    rig.run(&cmd!["unshare", "--net", "--uts"].running(&alone))?.succeeded()?;
    let seen = values(rig, "a", "seen")?;
    let expected = ["127.0.0.1,127.0.0.1,0,mine", "192.0.2.2,192.0.2.2,0,mine"];
    ensure!(seen.iter().eq(expected), "{seen:?}");
    Ok(())
}

/// Each rank starts a process in a new session: first a short one, and then one that never ends.
fn ranks(rig: &Rig, mode: &str, mpi: Mpi) -> Result<()> {
    need_two_cpus()?;
    let program = match mode {
        "split" => library(rig, mpi, "dll_main")?,
        _ => mpi.compile(rig, "task.c", &[])?,
    };
    let short = r#"a 2 1 system "setsid sh -c 'sleep 0.5; echo left=$OMP_NUM_THREADS' &""#;
    let short = farm(rig, &["--mode", mode], &program, &short.replace('$', r"\$"))?;
    rig.run(&short.env("OMP_NUM_THREADS", 2))?.succeeded()?;
    ensure!(log(rig, "a_out.txt")?.matches("left=1\n").count() == 2);

    let endless = r#"b 2 1 system "touch began; setsid env --ignore-signal sleep 600 &""#;
    let flags = ["--mode", mode, "--timeout", "5", "--grace", "200ms"];
    rig.run(&farm(rig, &flags, &program, endless)?)?.exited(1)?;
    ensure!(rig.path("began").exists());
    ensure_tasks(rig, "status", r#"["timeout"]"#)?;
    rig.ensure_nothing_left()
}
