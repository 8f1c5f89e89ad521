//! The top of the page: what ran, the verdict, the efficiencies, and how jobs shared their cores.

use lockstep_model::{Accuracy, Route};
use lockstep_text::figures::{count, percent, plural, seconds};
use lockstep_text::terminal::fit;
use maud::{Markup, html};

use super::chart::{bar, key, meter};
use super::elements::{caveats, facts, long_table, name, section, table};
use crate::advice::JobVerdict;
use crate::analysis::time_split::TimeSplit;
use crate::report::{JobReport, Report};

pub fn header(job: &JobReport, is_alone: bool) -> Markup {
    let number = |number: usize| (number > 0).then(|| count(number as u64));
    let time = |time: f64| (time > 0.0).then(|| seconds(time));
    let route = |route| match route {
        Route::Ebpf => "eBPF".into(),
        Route::Pmpi => "PMPI library".into(),
        Route::Sample => "Sampler".into(),
    };
    let known = [
        ("Wall time", Some(seconds(job.wall_s))),
        ("Ranks", number(job.ranks.len())),
        ("Hosts", number(job.summary.hosts)),
        ("Frozen", time(job.frozen_s)),
        ("Parked, all ranks", time(job.summary.time.parked_s)),
        ("Observed by", job.probe.map(route)),
        ("Overhead", job.summary.overhead.map(|share| Accuracy::Estimated.mark(percent(share)))),
    ];
    html! {
        header {
            p.brand { @if is_alone { "Lockstep report" } @else { "Job " (job.id) } }
            h1 {
                (name(&job.name))
                @if let Some(ending) = job.ending() { " " span.tag.bad[job.has_failed()] { (ending) } }
            }
            @if !job.command.is_empty() { p.command { code { (fit(&job.command, 2000)) } } }
            (facts(known.into_iter().filter_map(|(label, value)| Some((label, value?)))))
        }
    }
}

pub fn verdict(job: &JobReport) -> Markup {
    let verdict = JobVerdict::of(job);
    let split = TimeSplit::of_all(&job.ranks);
    html! {
        section.verdict.good[verdict.is_good].warn[!verdict.advice.is_empty()] {
            h2 { (verdict.headline) }
            @if split.total() > 0.0 {
                (bar(split, split.total(), job.ratio_accuracy()))
                (key(split, Some(job.ratio_accuracy()), html! {}))
            }
            @for advice in &verdict.advice {
                .advice {
                    p.cost { b { (advice.cost_text()) } "of the time" }
                    div {
                        h3 { (advice.problem.title()) }
                        p { (advice.evidence) }
                        p.remedy { (advice.remedy) }
                    }
                }
            }
            (caveats(&job.caveats()))
        }
    }
}

pub fn efficiencies(job: &JobReport) -> Markup {
    let Some(efficiency) = job.summary.efficiency else { return html! {} };
    let gauge = |title, fraction: f64, meaning| {
        html! {
            .gauge {
                h3 { (title) }
                b { (job.ratio_accuracy().mark(percent(fraction))) }
                (meter(fraction, "compute"))
                p { (meaning) }
            }
        }
    };
    let body = html! {
        .gauges {
            (gauge("Parallel", efficiency.parallel, "The share of all time spent computing."))
            span { "=" }
            (gauge("Load balance", efficiency.load_balance, "Mean work over the most work."))
            span { "×" }
            (gauge("Communication", efficiency.communication, "The busiest rank's time spent computing."))
        }
    };
    section("Efficiency", job.ratio_accuracy(), "", body)
}

/// The overview of a report with several jobs, which shared their cores.
pub fn jobs(report: &Report) -> Markup {
    let sharing = &report.sharing;
    let known = [
        ("Wall time", Some(seconds(report.wall_s))),
        ("Policy", Some(name(&sharing.policy))),
        ("Slice", sharing.slice_s.map(seconds)),
        ("Freezer", sharing.freezer.as_deref().map(name)),
        ("Switches", sharing.totals.as_ref().map(|it| count(it.switches))),
        ("Parks", sharing.totals.as_ref().map(|it| count(it.parks))),
    ];
    let row = |job: &JobReport| {
        let split = TimeSplit::of_all(&job.ranks);
        let efficiency =
            job.summary.efficiency.map(|it| job.ratio_accuracy().mark(percent(it.parallel)));
        html! {
            td { a href={ "#job-" (job.id) } { (job.id) ". " (fit(&job.name, 32)) } }
            td.n { (job.ranks.len()) }
            td.n { (seconds(job.wall_s)) }
            td.n { (efficiency.as_deref().unwrap_or("-")) }
            td.wide { (bar(split, split.total(), job.ratio_accuracy())) }
            td.bad[job.has_failed()] { (job.ending().unwrap_or_default()) }
        }
    };
    let headings = ["Job", ">Ranks", ">Wall time", ">Efficiency", "Time", "Ending"];
    let all = TimeSplit::of_all(report.jobs.iter().flat_map(|job| &job.ranks));
    let list =
        html! { (long_table(&headings, report.jobs.iter().map(row))) (key(all, None, html! {})) };
    html! {
        article {
            header {
                p.brand { "Lockstep report" }
                h1 { (plural(report.jobs.len(), "job")) " on the same cores" }
                (facts(known.into_iter().filter_map(|(label, value)| Some((label, value?)))))
            }
            (section("Jobs", Accuracy::Exact, "", list))
            (choices(report))
        }
    }
}

pub fn choices(report: &Report) -> Markup {
    let Some(adaptive) = &report.sharing.adaptive else { return html! {} };
    let lead = adaptive.gained_s.map(|gained_s| {
        let verb = if gained_s < 0.0 { "lost" } else { "gained" };
        format!("Sharing {verb} about {} against fixed slices.", seconds(gained_s.abs()))
    });
    let rows = adaptive.modes.iter().map(|choice| {
        html! { td.n { (seconds(choice.time_s)) } td.rest { (choice.reason()) } }
    });
    let body = table(&[">Time", "Choice"], rows);
    section("What the policy chose", Accuracy::Exact, &lead.unwrap_or_default(), body)
}
