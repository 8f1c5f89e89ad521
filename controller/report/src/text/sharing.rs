//! The table of jobs that shared their cores, and what the sharing policy did.

use std::collections::BTreeMap;

use lockstep_model::{Accuracy, TimePart};
use lockstep_text::figures::{list, percent, plural, seconds};
use lockstep_text::table::{Cell, Column};
use lockstep_text::terminal::{ALERT, BOLD, PLAIN, fit};

use super::bar::{bar, key};
use super::page::{TEXT_WIDTH, TextPage};
use crate::report::{JobReport, Report};

const COLUMNS: [Column; 11] = [
    Column::left("Job").min_width(4),
    Column::left("").min_width(11),
    Column::right("ranks"),
    Column::right("wall").min_width(9),
    Column::right("frozen").min_width(9),
    Column::right("parked").min_width(9),
    Column::right("MPI").min_width(7),
    Column::right("useful").min_width(7),
    Column::right("exit").min_width(5),
    Column::left("").min_width(2),
    Column::left("time"),
];

/// A line for each job, then the policy's choices, as `lockstep corun` prints them.
pub fn of_corun(report: &Report) -> String {
    let mut title = vec![format!("{BOLD}{}{BOLD:#}", plural(report.jobs.len(), "job"))];
    title.push(seconds(report.wall_s));
    title.push(format!("policy {}", fit(&report.sharing.policy, 12)));
    title.extend(report.sharing.slice_s.map(|slice| format!("{} slices", seconds(slice))));
    title.extend(report.sharing.freezer.as_ref().map(|name| format!("{} freezer", fit(name, 12))));
    let mut page = TextPage::new(&title.join(" · "));

    let rows = report.jobs.iter().map(|job| row(&mut page, job)).collect();
    page.table(COLUMNS, rows);
    for line in
        key(report.jobs.iter().filter_map(|job| job.summary.cores.seconds.shares()), TEXT_WIDTH)
    {
        page.labelled("", line);
    }
    page.blank();
    adaptive_lines(&mut page, report);
    page.blank();
    page.caveats(&caveats(report));
    page.finish()
}

fn row(page: &mut TextPage, job: &JobReport) -> [Cell; 11] {
    let mut fraction = |value: Option<f64>| {
        value.map_or("-".into(), |value| page.mark(job.summary.core_accuracy(), percent(value)))
    };
    let shares = job.summary.cores.seconds.shares();
    let ranks = if job.ranks.is_empty() { "-".into() } else { job.ranks.len().to_string() };
    let exit = job.exit_code.map_or("-".into(), |code| code.to_string());
    [
        format!("{} ", job.id).into(),
        fit(&job.name, 11).into(),
        ranks.into(),
        seconds(job.wall_s).into(),
        seconds(job.frozen_s).into(),
        seconds(job.summary.time.parked_s).into(),
        fraction(shares.map(|shares| shares[TimePart::Mpi])).into(),
        fraction(job.summary.useful()).into(),
        Cell::styled(if job.has_failed() { ALERT } else { PLAIN }, exit),
        Cell::default(),
        shares.map(|shares| bar(shares, 10)).unwrap_or_default(),
    ]
}

/// The jobs' caveats. One that several jobs have is given once, with all their ids.
fn caveats(report: &Report) -> Vec<String> {
    let mut jobs_by_caveat: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for job in &report.jobs {
        for caveat in job.caveats() {
            jobs_by_caveat.entry(caveat).or_default().push(job.id);
        }
    }
    let mut shared: Vec<_> = jobs_by_caveat.into_iter().map(|(text, ids)| (ids, text)).collect();
    shared.sort();
    let with_ids = |(ids, caveat): (Vec<u64>, String)| {
        let ids: Vec<String> = ids.iter().map(u64::to_string).collect();
        format!("{}: {caveat}", list("Job", &ids))
    };
    shared.into_iter().map(with_ids).collect()
}

/// Adds the adaptive policy's modes, its estimated gain, and the number of parks.
fn adaptive_lines(page: &mut TextPage, report: &Report) {
    if let Some(adaptive) = &report.sharing.adaptive {
        for (index, choice) in adaptive.modes.iter().enumerate() {
            let text = format!("{:>8}  {}", seconds(choice.time_s), choice.reason());
            page.labelled(if index == 0 { "Chose" } else { "" }, text);
        }
        let (failed, trials) = (adaptive.failed_trials, plural(adaptive.trials as usize, "trial"));
        if let Some(gained_s) = adaptive.gained_s {
            let label = if gained_s < 0.0 { "Lost" } else { "Gained" };
            let time = page.mark(Accuracy::Estimated, seconds(gained_s.abs()));
            let text = format!("{time:>8}  against running in turn; {trials}, {failed} abandoned");
            page.labelled(label, text);
        } else if adaptive.trials > 0 {
            page.labelled("Gained", format!("{:>8}  {trials}, {failed} abandoned", "unknown"));
        }
        if adaptive.trials > 0 && adaptive.unmeasured_s > 0.0 {
            let time = seconds(adaptive.unmeasured_s);
            page.labelled("", format!("{time:>8}  side by side at unmeasured speeds is left out"));
        }
    }
    if let Some(totals) = report.sharing.totals.as_ref().filter(|totals| totals.parks > 0) {
        let (parks, missed) = (totals.parks, totals.missed_deadlines);
        page.labelled("Parks", format!("{parks:>8}  of which {missed} ran to their deadline"));
    }
}
