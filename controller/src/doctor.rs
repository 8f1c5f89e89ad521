//! Tries each thing that Lockstep needs, and says how to fix what fails.

use lockstep_agent::freezer::{SelfTestResult, try_cpuset, try_freezer};
use lockstep_launcher::batch_system_of;
use lockstep_model::FreezerKind;
use lockstep_observe::{HostDiagnosis, diagnose};
use lockstep_text::table::{Column, Table};
use serde::Serialize;

const CGROUP_FIX: &str = "run as root with /sys/fs/cgroup mounted writable, or in a delegated \
                          cgroup: systemd-run --user --scope -p Delegate=yes lockstep ...";
const CPUSET_FIX: &str = "run as root, in a cgroup with +cpuset in its cgroup.subtree_control; \
                          observing and freezing work without it";
const SAMPLE_ROUTE: &str = "sample: node-agent sees every job with the sampler, which counts no \
                            calls; run and corun preload the PMPI library";

#[derive(Serialize)]
pub struct DoctorReport {
    schema: u32,
    /// How jobs would be observed. `None` if they cannot be.
    pub route: Option<&'static str>,
    freezer: Option<FreezerKind>,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    works: bool,
    detail: String,
    fix: Option<String>,
}

/// Runs every check on this machine.
pub fn examine() -> DoctorReport {
    let mut report = DoctorReport::new(diagnose(), try_freezer, try_cpuset());
    if let Some(system) = batch_system_of(std::process::id()) {
        // Lockstep makes no cgroups in a batch job: the batch system would lose track of the ranks.
        let on_cgroups =
            report.checks.iter_mut().filter(|it| ["freezer", "cpuset"].contains(&it.name));
        for fix in on_cgroups.filter_map(|check| check.fix.as_mut()) {
            *fix =
                format!("none is needed: in a {system} job, signals and affinity take its place");
        }
    }
    report
}

impl DoctorReport {
    fn new(
        observing: HostDiagnosis,
        try_freezer: impl Fn(FreezerKind) -> SelfTestResult,
        cpuset: SelfTestResult,
    ) -> Self {
        let mut checks: Vec<Check> = (observing.findings.into_iter())
            .map(|it| Check { name: it.name, works: it.works, detail: it.detail, fix: it.fix })
            .collect();
        let (freezer, check) = check_freezers(try_freezer);
        checks.push(check);
        checks.push(Check {
            name: "cpuset",
            works: cpuset.is_ok(),
            fix: cpuset.is_err().then(|| CPUSET_FIX.into()),
            detail: cpuset.unwrap_or_else(|why| why),
        });
        Self { schema: 1, route: observing.route, freezer, checks }
    }

    pub fn text(&self) -> String {
        let mut rows = Vec::new();
        for Check { name, works, detail, fix } in &self.checks {
            rows.push([if *works { "ok" } else { "NO" }.into(), name.to_string(), detail.clone()]);
            if let Some(fix) = fix {
                rows.push([String::new(), String::new(), format!("fix: {fix}")]);
            }
        }
        let checks = Table::new([Column::left(""); 3], rows);
        let route = match self.route {
            Some("classic-uprobe") => "classic-uprobe: eBPF, on the common MPI functions only",
            Some("multi-uprobe") => "multi-uprobe: eBPF, on every MPI function that Lockstep knows",
            Some("pmpi") => "pmpi: a library preloaded into each job",
            Some("sample") => SAMPLE_ROUTE,
            Some(other) => other,
            None => "none: jobs cannot be observed here",
        };
        let freezer = match self.freezer {
            Some(FreezerKind::V2) => "v2: cgroup.freeze",
            Some(FreezerKind::V1) => "v1: freezer.state",
            Some(FreezerKind::Signal) => "signal: SIGSTOP and SIGCONT",
            None => "none: jobs cannot be gang-scheduled here",
        };
        format!("{checks}\nRoute    {route}\nFreezer  {freezer}\n")
    }
}

/// Finds the best freezer that works. Signals count as a freezer, but only a cgroup passes the check.
fn check_freezers(
    try_freezer: impl Fn(FreezerKind) -> SelfTestResult,
) -> (Option<FreezerKind>, Check) {
    let mut details = Vec::new();
    let best = FreezerKind::ALL.into_iter().find(|&kind| {
        let trial = try_freezer(kind);
        let (Ok(detail) | Err(detail)) = &trial;
        details.push(format!("{}: {detail}", kind.name()));
        trial.is_ok()
    });
    let works = matches!(best, Some(FreezerKind::V2 | FreezerKind::V1));
    let fix = (!works).then(|| CGROUP_FIX.into());
    (best, Check { name: "freezer", works, detail: details.join("; "), fix })
}

#[cfg(test)]
mod tests {
    use lockstep_observe::HostCheck;
    use serde_json::json;

    use super::*;

    fn report(route: Option<&'static str>, best: FreezerKind) -> DoctorReport {
        let (detail, fix) = ("not\x1b permitted".into(), Some("use sudo".into()));
        let findings = vec![HostCheck { name: "bpf", works: false, detail, fix }];
        let try_freezer = |kind| if kind == best { Ok("froze".into()) } else { Err("no".into()) };
        DoctorReport::new(HostDiagnosis { route, findings }, try_freezer, Ok("confined".into()))
    }

    #[test]
    fn a_failure_is_followed_by_its_fix() {
        let expected = "\
NO  bpf      not? permitted
             fix: use sudo
ok  freezer  v2: no; v1: froze
ok  cpuset   confined

Route    none: jobs cannot be observed here
Freezer  v1: freezer.state
";
        assert_eq!(report(None, FreezerKind::V1).text(), expected);
    }

    #[test]
    fn signals_are_named_as_the_freezer_and_still_get_a_fix() {
        let json = serde_json::to_value(report(Some("pmpi"), FreezerKind::Signal)).unwrap();
        assert_eq!((&json["route"], &json["freezer"]), (&json!("pmpi"), &json!("signal")));
        let detail = "v2: no; v1: no; signal: froze";
        let check = json!({"name": "freezer", "works": false, "detail": detail, "fix": CGROUP_FIX});
        assert_eq!(json["checks"][1], check);
    }

    #[test]
    fn the_sample_route_says_what_each_program_does() {
        let text = report(Some("sample"), FreezerKind::V2).text();
        let route = text.lines().find(|line| line.starts_with("Route    sample: ")).unwrap();
        assert!(route.contains("node-agent") && route.contains("PMPI library"), "{route}");
    }
}
