//! Under the real `sudo`, a job runs as the user who called it, in that user's environment.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Result, ensure};
use lockstep_tests::host::{need_program, need_root};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Route, Suite, cmd};

const NOBODY: u32 = 65534;

pub fn register(suite: &mut Suite) {
    suite.test("lammps_runs_as_the_caller", lammps);
    suite.test("a_job_has_its_callers_environment_and_limits", surroundings);
    suite.test("the_callers_variables_do_not_reach_root", not_root);
    suite.test("reports_go_only_where_the_caller_may_write", forbidden_report);
    suite.test("a_job_can_still_run_as_root", as_root);
    for route in Route::BOTH {
        suite.test(format!("corun::{route}"), move |rig| corun(rig, route));
    }
}

/// Runs shell text on a terminal, as a user who may use sudo. `$L` is `lockstep`.
fn typed(rig: &Rig, script: &str) -> Result<Cmd> {
    need_root()?;
    need_program("sudo")?;
    if !rig.path("sudoers").exists() {
        Products::unprivileged(rig)?;
        let rules = "Defaults env_reset, use_pty, !syslog, !mail_badpass
                     Defaults secure_path=\"/usr/sbin:/usr/bin:/sbin:/bin\"
                     nobody ALL=(ALL) NOPASSWD: ALL\n";
        fs::write(rig.path("sudoers"), rules)?;
        fs::set_permissions(rig.path("sudoers"), Permissions::from_mode(0o440))?;
    }
    fs::write(rig.path("typed.sh"), format!("{script}\nexit $?"))?;
    let user = cmd!["setpriv", format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]
        .args(["--groups=50,100", "env", "-i", "PATH=/usr/bin:/bin", "SHELL=/bin/sh"])
        .args([format!("HOME={}", rig.path("").display())])
        .args([format!("L={}", rig.path("bin/lockstep").display())])
        .args([need_program("script")?.display()])
        .args(["-qec", "bash -e typed.sh", "/dev/null"]);
    // `sudo` resolves the host's name, so make it `localhost`.
    let alone = "hostname localhost; ip link set lo up; mount --bind sudoers /etc/sudoers";
    Ok(cmd!["unshare", "--mount", "--uts", "--net"].running(&user.after(alone)))
}

fn ensure_owned(rig: &Rig, files: &[&str]) -> Result<()> {
    for file in files {
        let found = fs::metadata(rig.path(file))?;
        ensure!([found.uid(), found.gid()] == [NOBODY; 2], "{file} is not the caller's");
    }
    Ok(())
}

/// The program is only on the caller's `PATH`, and its library only on their `LD_LIBRARY_PATH`.
fn lammps(rig: &Rig) -> Result<()> {
    Route::Ebpf.need()?;
    need_program("lmp")?;
    let (input, mpirun) = (rig.copy_source("melt.lammps")?, Mpi::OpenMpi.tool("mpirun")?);
    let script = format!(
        r#"mkdir own; sed s/liblammps/libprivat/ "$(command -v lmp)" >own/mylmp; chmod +x own/mylmp
           ldd "$(command -v lmp)" | while read -r name _ path _; do
               case $name in liblammps*) ln -s "$path" "own/libprivat${{name#liblammps}}" ;; esac
           done
           export PATH=$PWD/own:$PATH LD_LIBRARY_PATH=$PWD/own OMPI_MCA_btl=self,vader
           sudo $L run --report report.json --report report.html -- \
               {mpirun} --oversubscribe -n 2 mylmp -in {input}"#
    );
    rig.run(&typed(rig, &script)?)?.succeeded()?;
    let [report] = rig.report()?;
    ensure!(report.probe.as_deref() == Some("ebpf") && report.ranks.len() == 2);
    ensure_owned(rig, &["log.lammps", "report.json", "report.html"])?;
    rig.ensure_nothing_left()
}

fn surroundings(rig: &Rig) -> Result<()> {
    let script = r#"export OMP_NUM_THREADS=3 TMPDIR=$PWD KEPT=before CHANGED=before
        ulimit -s 20000; umask 007
        show='id; env | grep -Ev "^(_|SHLVL|LOCKSTEP_.*)=" | sort; ulimit -s; umask
              grep ^Cap[PE] /proc/self/status; echo reopened >/dev/stderr'
        CHANGED=after bash -ec "$show" >plain
        sudo CHANGED=after $L run --probe ebpf --report report.json -- bash -ec "$show" >observed"#;
    Route::Ebpf.need()?;
    rig.run(&typed(rig, script)?)?.succeeded()?;
    let (plain, observed) = (rig.read("plain")?, rig.read("observed")?);
    ensure!(plain == observed && plain.contains("OMP_NUM_THREADS=3"), "{plain}\n{observed}");
    ensure!(fs::metadata(rig.path("report.json"))?.mode() & 0o777 == 0o660);
    Ok(())
}

fn not_root(rig: &Rig) -> Result<()> {
    let script = r#"export LOCKSTEP_CONFIG=/absent LD_DEBUG=files LD_DEBUG_OUTPUT=$PWD/loader
        sudo $L corun true true"#;
    rig.run(&typed(rig, script)?)?.succeeded()?;
    let files =
        fs::read_dir(rig.path(""))?.flatten().map(|it| it.file_name().display().to_string());
    let logs: Vec<String> = files.filter(|name| name.starts_with("loader.")).collect();
    ensure!(logs.len() >= 2, "the jobs did not get the variables");
    ensure_owned(rig, &Vec::from_iter(logs.iter().map(String::as_str)))
}

fn forbidden_report(rig: &Rig) -> Result<()> {
    fs::create_dir(rig.path("roots"))?;
    let script = "sudo $L run --report roots/report.json -- touch ran";
    let output = rig.run(&typed(rig, script)?)?.exited(125)?;
    ensure!(output.stdout.contains("permission denied") && !rig.path("ran").exists());
    Ok(())
}

fn as_root(rig: &Rig) -> Result<()> {
    let script = r#"sudo $L run --as-root -- id -u >flag
        echo "$L run -- id -u" >script; sudo sh script >shell
        sudo timeout 60 $L run -- id -u >wrapped"#;
    rig.run(&typed(rig, script)?)?.succeeded()?;
    let ids = ["flag", "shell", "wrapped"].map(|file| rig.read(file));
    ensure!(ids.into_iter().collect::<Result<String>>()? == "0\n0\n65534\n");
    Ok(())
}

fn corun(rig: &Rig, route: Route) -> Result<()> {
    route.need()?;
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    let jobs = [job.named("a"), job.named("b")];
    let corun = cmd!["corun", "--probe", route, "--report", "report.json"];
    let corun = corun.args(jobs.iter().map(|job| job.command()));
    rig.run(&typed(rig, &format!("sudo $L {corun}"))?)?.succeeded()?;
    for (report, job) in rig.report::<2>()?.iter().zip(&jobs) {
        report.ensure_exact(&job.ledgers()?)?;
    }
    ensure_owned(rig, &["a.0.ledger", "b.1.ledger", "report.json"])?;
    rig.ensure_nothing_left()
}
