//! What the policy chose, why, and what came of it.

use std::collections::BTreeMap;

use anstyle::Style;
use lockstep_model::Accuracy;
use lockstep_text::figures::{list, percent, plural, seconds};
use lockstep_text::terminal::fit;

use super::bar::{PARTS, bar, shares};
use super::page::{ALERT, BOLD, DIM, TextPage};
use crate::report::Report;

/// A line for each job.
pub fn of_corun(report: &Report) -> String {
    let mut title = vec![format!("{BOLD}{}{BOLD:#}", plural(report.jobs.len(), "job"))];
    title.push(seconds(report.wall_s));
    title.push(format!("policy {}", fit(&report.sharing.policy, 12)));
    title.extend(report.sharing.slice_s.map(|slice| format!("{} slices", seconds(slice))));
    title.extend(report.sharing.freezer.as_ref().map(|name| format!("{} freezer", fit(name, 12))));
    let mut page = TextPage::new(&title.join(" · "));

    let layout = |[id, name, ranks, wall, frozen, parked, mpi, efficiency]: [&str; 8]| {
        format!(
            "{id:<3} {name:<11}{ranks:>5}{wall:>9}{frozen:>9}{parked:>9}{mpi:>7}{efficiency:>7}"
        )
    };
    page.blank();
    let heading = layout(["Job", "", "ranks", "wall", "frozen", "parked", "MPI", "effic."]);
    page.line(format!("{DIM}{heading} exit  time{DIM:#}"));
    for job in &report.jobs {
        let mut cell = |fraction: Option<f64>| {
            fraction.map_or("-".into(), |f| page.mark(Accuracy::exact_if(job.exact), percent(f)))
        };
        let shares = shares(job);
        let mpi =
            cell(shares.filter(|s| s[2] < 1.0).map(|[compute, mpi, _]| mpi / (compute + mpi)));
        let efficiency = cell(job.efficiency.map(|efficiency| efficiency.parallel));
        let ranks = if job.ranks.is_empty() { "-".into() } else { job.ranks.len().to_string() };
        let (id, name) = (job.id.to_string(), fit(&job.name, 11));
        let (wall, frozen) = (seconds(job.wall_s), seconds(job.frozen_s));
        let cells =
            layout([&id, &name, &ranks, &wall, &frozen, &seconds(job.parked_s), &mpi, &efficiency]);
        let style = if job.has_failed() { ALERT } else { Style::new() };
        let exit = job.exit_code.map_or("-".into(), |code| code.to_string());
        let bar = shares.map(|shares| bar(shares, 10)).unwrap_or_default();
        page.line(format!("{cells}{style}{exit:>5}{style:#}  {bar}"));
    }
    if report.jobs.iter().any(|job| shares(job).is_some()) {
        let key = PARTS.map(|(name, glyph, style)| format!("{style}{glyph}{style:#} {name}"));
        page.line(format!("{:48}{}", "", key.join("   ")));
    }
    page.blank();
    adaptive_lines(&mut page, report);
    page.blank();
    let mut jobs_by_caveat: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for job in &report.jobs {
        for caveat in job.caveats() {
            jobs_by_caveat.entry(caveat).or_default().push(job.id);
        }
    }
    let mut shared: Vec<_> = jobs_by_caveat.into_iter().map(|(text, ids)| (ids, text)).collect();
    shared.sort();
    for (ids, caveat) in shared {
        let ids: Vec<String> = ids.iter().map(u64::to_string).collect();
        page.caveat(&format!("{}: {caveat}", list("Job", &ids)));
    }
    page.finish()
}

fn adaptive_lines(page: &mut TextPage, report: &Report) {
    if let Some(adaptive) = &report.sharing.adaptive {
        for (index, choice) in adaptive.modes.iter().enumerate() {
            let text = format!("{:>8}  {}", seconds(choice.time_s), choice.reason());
            page.labelled(if index == 0 { "Chose" } else { "" }, text);
        }
        if let Some(gained_s) = adaptive.gained_s {
            let label = if gained_s < 0.0 { "Lost" } else { "Gained" };
            let time = page.mark(Accuracy::Estimated, seconds(gained_s.abs()));
            let (failed, trials) =
                (adaptive.failed_trials, plural(adaptive.trials as usize, "trial"));
            let text = format!("{time:>8}  against slices; {trials}, {failed} abandoned");
            page.labelled(label, text);
        }
    }
    if let Some(totals) = report.sharing.totals.as_ref().filter(|totals| totals.parks > 0) {
        let (parks, missed) = (totals.parks, totals.missed_deadlines);
        page.labelled("Parks", format!("{parks:>8}  of which {missed} ran to their deadline"));
    }
}
