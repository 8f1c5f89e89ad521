//! One job's summary: its time, costliest calls, efficiency, verdict and caveats.

use lockstep_model::Route;
use lockstep_text::figures::{percent, plural, seconds};
use lockstep_text::terminal::{ALERT, BOLD, PLAIN, fit};

use super::bar::{bar, key_with_shares};
use super::calls;
use super::page::TextPage;
use crate::advice::JobVerdict;
use crate::report::JobReport;

/// One job's full summary, as `lockstep run` prints it.
pub fn of_job(job: &JobReport) -> String {
    let mut title = vec![format!("{BOLD}{}{BOLD:#}", fit(&job.name, 24))];
    if !job.ranks.is_empty() {
        title.push(plural(job.ranks.len(), "rank"));
    }
    title.push(seconds(job.wall_s));
    let style = if job.has_failed() { ALERT } else { PLAIN };
    title.extend(job.ending().map(|ending| format!("{style}{ending}{style:#}")));
    let mut page = TextPage::new(&title.join(" · "));

    if let Some(shares) = job.summary.time.shares() {
        page.blank();
        page.labelled("Time", bar(shares, 64).to_string());
        let key = key_with_shares(&mut page, job.summary.time, job.ratio_accuracy());
        page.labelled("", key);
    }
    calls::table(&mut page, &job.summary.functions);
    page.blank();
    efficiencies(&mut page, job);
    page.blank();
    verdict(&mut page, job);
    page.blank();
    page.caveats(&job.caveats());
    page.finish()
}

fn efficiencies(page: &mut TextPage, job: &JobReport) {
    let accuracy = job.ratio_accuracy();
    if let Some(efficiency) = job.summary.efficiency {
        let [parallel, balance, communication] =
            [efficiency.parallel, efficiency.load_balance, efficiency.communication]
                .map(|fraction| page.mark(accuracy, percent(fraction)));
        let factors = format!("{balance} load balance × {communication} communication");
        page.labelled("Efficiency", format!("{BOLD}{parallel} parallel{BOLD:#} = {factors}"));
    }
    if let Some((rank, mean)) = job.slowest() {
        let lead = rank.useful_s() / mean - 1.0;
        let (time, lead) =
            (page.mark(accuracy, seconds(rank.useful_s())), page.mark(accuracy, percent(lead)));
        let name = job.rank_name(rank);
        page.labelled("Slowest", format!("rank {name} computed for {time}, {lead} above the mean"));
    }
    if let (Some(overhead), Some(probe)) = (job.summary.overhead, job.probe) {
        let route = match probe {
            Route::Ebpf => "eBPF",
            Route::Pmpi => "the PMPI library",
            Route::Sample => "the sampler alone",
        };
        page.labelled("Overhead", format!("about {}, observed by {route}", percent(overhead)));
    }
}

/// Adds the verdict, the advice on the main problem, and the names of any lesser problems.
fn verdict(page: &mut TextPage, job: &JobReport) {
    if job.ranks.is_empty() {
        return;
    }
    let verdict = JobVerdict::of(job);
    page.paragraph("Verdict", &verdict.headline);
    if let Some((first, rest)) = verdict.advice.split_first() {
        page.paragraph("", &first.evidence);
        page.paragraph("Advice", &first.remedy);
        let rest = rest.iter().map(|it| format!("{} ({})", it.problem.title(), it.cost_text()));
        page.paragraph("Also", &rest.collect::<Vec<_>>().join("; "));
    }
}
