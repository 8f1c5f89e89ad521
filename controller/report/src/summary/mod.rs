//! The summary that a person reads when jobs end. It is pure: a report in, coloured text out.

mod calls;
mod choices;
mod compare;
pub mod figures;
mod page;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anstyle::{AnsiColor, Style};
use lockstep_model::{RankTotals, Route};

pub use self::choices::reason;
pub use self::compare::of_comparison;
use self::figures::{Trust, fit, list, percent, plural, seconds};
use self::page::{ALERT, BOLD, DIM, Page};
use crate::advice::Verdict;
use crate::{JobReport, Report};

/// The parts of a rank's time. Their glyphs differ, so that the bar reads without colour.
const PARTS: [(&str, &str, Style); 3] = [
    ("compute", "█", AnsiColor::Green.on_default()),
    ("MPI", "▒", AnsiColor::Yellow.on_default()),
    ("frozen", "░", AnsiColor::Blue.on_default()),
];

/// All about each job, after how they shared their cores if there are several.
pub fn of_report(report: &Report) -> String {
    let shared = (report.jobs.len() != 1).then(|| of_corun(report));
    shared.into_iter().chain(report.jobs.iter().map(of_job)).collect()
}

/// All about one job.
pub fn of_job(job: &JobReport) -> String {
    let mut title = vec![format!("{BOLD}{}{BOLD:#}", fit(&job.name, 24))];
    title.extend((!job.ranks.is_empty()).then(|| plural(job.ranks.len(), "rank")));
    title.push(seconds(job.wall_s));
    let style = if job.has_failed() { ALERT } else { Style::new() };
    title.extend(job.ending().map(|ending| format!("{style}{ending}{style:#}")));
    let mut page = Page::new(&title.join(" · "));

    if let Some(shares) = shares(job) {
        page.blank();
        page.labelled("Time", bar(shares, 64));
        let trust = Trust::exact_if(job.exact);
        let parts =
            PARTS.iter().zip(shares).filter(|((name, ..), s)| *s > 0.0 || *name != "frozen");
        let key: Vec<String> = parts
            .map(|((name, glyph, style), share)| {
                format!("{style}{glyph}{style:#} {name} {}", page.mark(trust, percent(share)))
            })
            .collect();
        page.labelled("", key.join("   "));
    }
    calls::table(&mut page, job);
    page.blank();
    efficiencies(&mut page, job);
    page.blank();
    verdict(&mut page, job);
    page.blank();
    job.caveats().iter().for_each(|caveat| page.caveat(caveat));
    page.finish()
}

/// A line for each job.
pub fn of_corun(report: &Report) -> String {
    let mut title = vec![format!("{BOLD}{}{BOLD:#}", plural(report.jobs.len(), "job"))];
    title.push(seconds(report.wall_s));
    title.push(format!("policy {}", fit(&report.sharing.policy, 12)));
    title.extend(report.sharing.slice_s.map(|slice| format!("{} slices", seconds(slice))));
    title.extend(report.sharing.freezer.as_ref().map(|name| format!("{} freezer", fit(name, 12))));
    let mut page = Page::new(&title.join(" · "));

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
            fraction.map_or("-".into(), |f| page.mark(Trust::exact_if(job.exact), percent(f)))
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
    choices::lines(&mut page, report);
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

/// The fraction of the ranks' time in each of [`PARTS`], if they had any.
fn shares(job: &JobReport) -> Option<[f64; 3]> {
    let times: [fn(&RankTotals) -> f64; 3] = [RankTotals::useful_s, |r| r.mpi_s, |r| r.frozen_s];
    let sums = times.map(|time| job.ranks.iter().map(time).sum::<f64>());
    let all: f64 = sums.iter().sum();
    (all > 0.0).then(|| sums.map(|sum| sum / all))
}

/// Rounding the edges, and not the lengths, makes the parts fill `width` exactly.
fn bar(shares: [f64; 3], width: usize) -> String {
    let (mut reach, mut drawn) = (0.0, 0);
    let draw = |((_, glyph, style), share): (&(&str, &str, Style), f64)| {
        reach += share;
        let edge = ((reach * width as f64).round() as usize).clamp(drawn, width);
        format!("{style}{}{style:#}", glyph.repeat(edge - std::mem::replace(&mut drawn, edge)))
    };
    PARTS.iter().zip(shares).map(draw).collect()
}

fn efficiencies(page: &mut Page, job: &JobReport) {
    let trust = Trust::exact_if(job.exact);
    if let Some(efficiency) = job.efficiency {
        let [parallel, balance, communication] =
            [efficiency.parallel, efficiency.load_balance, efficiency.communication]
                .map(|fraction| page.mark(trust, percent(fraction)));
        let factors = format!("{balance} load balance × {communication} communication");
        page.labelled("Efficiency", format!("{BOLD}{parallel} parallel{BOLD:#} = {factors}"));
    }
    if let Some((rank, mean)) = job.slowest() {
        let lead = rank.useful_s() / mean - 1.0;
        let (time, lead) =
            (page.mark(trust, seconds(rank.useful_s())), page.mark(trust, percent(lead)));
        let name = job.rank_name(rank);
        page.labelled("Slowest", format!("rank {name} computed for {time}, {lead} above the mean"));
    }
    if let (Some(overhead), Some(probe)) = (job.overhead, job.probe) {
        let route = match probe {
            Route::Ebpf => "eBPF",
            Route::Pmpi => "the PMPI library",
        };
        page.labelled("Overhead", format!("about {}, observed by {route}", percent(overhead)));
    }
}

/// The headline, what to do about it, and the names of any lesser problems.
fn verdict(page: &mut Page, job: &JobReport) {
    if job.ranks.is_empty() {
        return;
    }
    let verdict = Verdict::of(job);
    page.paragraph("Verdict", &verdict.headline);
    if let Some((first, rest)) = verdict.advice.split_first() {
        page.paragraph("", &first.evidence);
        page.paragraph("Advice", &first.remedy);
        let rest = rest.iter().map(|it| format!("{} ({})", it.problem.title(), it.cost_text()));
        page.paragraph("Also", &rest.collect::<Vec<_>>().join("; "));
    }
}
