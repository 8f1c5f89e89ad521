//! The top of the page: what ran, the verdict, the efficiencies, and how jobs shared their cores.

use lockstep_model::{Accuracy, CoreTime, Route, TimePart};
use lockstep_text::figures::{count, percent, plural, seconds};
use lockstep_text::terminal::fit;
use maud::{Markup, html};

use super::chart::{bar, key, meter};
use super::elements::{caveats, facts, long_table, name, section, table};
use crate::advice::JobVerdict;
use crate::analysis::time_split::TimeSplit;
use crate::analysis::{facts, losses};
use crate::report::{JobReport, Report};
use crate::text;

pub fn header(job: &JobReport, is_alone: bool) -> Markup {
    let number = |number: usize| (number > 0).then(|| count(number as u64));
    let time = |time: f64| (time > 0.0).then(|| seconds(time));
    let route = |route| match route {
        Route::Ebpf => "eBPF".into(),
        Route::Pmpi => "PMPI library".into(),
        Route::Sample => "Sampler".into(),
    };
    let known = [
        ("Slurm", job.slurm.as_ref().map(|slurm| slurm.describe())),
        ("Wall time", Some(seconds(job.wall_s))),
        ("Ranks", number(job.ranks.len())),
        ("Hosts", number(job.summary.hosts)),
        (
            "Cores",
            number(job.summary.cores.count as usize).filter(|_| job.summary.cores.is_sampled),
        ),
        ("Threads", facts::threads(job)),
        ("Peak memory", facts::memory(job)),
        ("Files", facts::files(job)),
        ("Scavenging", facts::lending(job)),
        ("Started", facts::date(job)),
        ("MPI", job.mpi_version.as_deref().map(name)),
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
    let (split, accuracy) = (TimeSplit::of_job(job), job.summary.core_accuracy());
    html! {
        section.verdict.good[verdict.is_good].warn[!verdict.advice.is_empty() || job.hang.is_some()] {
            @if let Some((useful, accuracy)) = job.useful() {
                p.useful {
                    b { (accuracy.mark(percent(useful))) }
                    @if job.summary.cores.is_sampled { "of the core time was useful" }
                    @else { "was useful at most: this report counts all time outside MPI" }
                }
            }
            h2 { (verdict.headline) }
            @if let Some(hang) = &job.hang {
                pre.hang { (anstream::adapter::strip_str(text::of_diagnosis(hang).trim_end()).to_string()) }
            }
            @if split.total() > 0.0 {
                (bar(split, split.total(), accuracy))
                (key(split, Some(accuracy), html! {}))
            }
            @if job.summary.cores.is_sampled { (rankings(job)) }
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

/// The largest losses beside the hottest functions.
fn rankings(job: &JobReport) -> Markup {
    const MAX_HOTSPOTS: usize = 5;
    let share = |share| job.summary.core_accuracy().mark(percent(share));
    let (losses, mut hotspots) = (losses::largest(job), job.hotspots(TimePart::Compute));
    hotspots.retain(|it| it.share >= CoreTime::NOTABLE);
    html! {
        .pair {
            @if !losses.is_empty() { .ranking {
                h3 { "Largest losses" }
                ul { @for loss in losses {
                    li { b { (share(loss.share)) } span { (loss.part.label()) " " small { (name(&loss.cause)) } } }
                } }
            } }
            @if !hotspots.is_empty() { .ranking {
                h3 { "Hottest functions" }
                ul { @for it in hotspots.iter().take(MAX_HOTSPOTS) {
                    li {
                        b { (share(it.share)) }
                        span { code { (name(&it.function)) } " " small { (name(it.object.as_deref().unwrap_or_default())) } }
                    }
                } }
            } }
        }
    }
}

pub fn efficiencies(job: &JobReport) -> Markup {
    let Some(efficiency) = job.summary.efficiency else { return html! {} };
    let gauge = |accuracy: Accuracy, (title, fraction, meaning): (&str, f64, &str)| {
        html! {
            .gauge {
                h3 { (title) }
                b { (accuracy.mark(percent(fraction))) }
                (meter(fraction, "compute"))
                p { (meaning) }
            }
        }
    };
    let product = |accuracy, [whole, first, second]: [_; 3]| {
        html! {
            .gauges { (gauge(accuracy, whole)) span { "=" } (gauge(accuracy, first)) span { "×" } (gauge(accuracy, second)) }
        }
    };
    let balance = (
        "Load balance",
        efficiency.load_balance,
        "The mean rank's time outside MPI over the most.",
    );
    let body = html! {
        (product(job.ratio_accuracy(), [
            ("Parallel", efficiency.parallel, "The share of the ranks' time outside MPI."),
            balance,
            ("Communication", efficiency.communication, "That share for the busiest rank."),
        ]))
        @if let (2.., Some(within), Some(between)) = (job.summary.hosts, efficiency.load_balance_in, efficiency.load_balance_out) {
            (product(job.ratio_accuracy(), [
                balance,
                ("Within nodes", within, "The busiest node over the busiest rank."),
                ("Between nodes", between, "The mean node over the busiest."),
            ]))
        }
        @if let [Some(parallel), Some(serial), Some(even)] = [efficiency.omp_parallel, efficiency.omp_serialization, efficiency.omp_load_balance] {
            (product(Accuracy::Estimated, [
                ("OpenMP", parallel, "The share of the threads' time that was not idle."),
                ("Serialisation", serial, "What waiting between parallel regions leaves."),
                ("Thread balance", even, "What waiting inside them leaves."),
            ]))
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
        let split = TimeSplit::of_job(job);
        let useful = job.useful().map(|(useful, accuracy)| accuracy.mark(percent(useful)));
        html! {
            td { a href={ "#job-" (job.id) } { (job.id) ". " (fit(&job.name, 32)) } }
            td.n { (job.ranks.len()) }
            td.n { (seconds(job.wall_s)) }
            td.n { (useful.as_deref().unwrap_or("-")) }
            td.wide { (bar(split, split.total(), job.summary.core_accuracy())) }
            td.bad[job.has_failed()] { (job.ending().unwrap_or_default()) }
        }
    };
    let headings = ["Job", ">Ranks", ">Wall time", ">Useful", "Time", "Ending"];
    let all = report.jobs.iter().map(TimeSplit::of_job).sum();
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
        format!("Sharing {verb} about {} against running in turn.", seconds(gained_s.abs()))
    });
    let rows = adaptive.modes.iter().map(|choice| {
        html! { td.n { (seconds(choice.time_s)) } td.rest { (choice.reason()) } }
    });
    let body = table(&[">Time", "Choice"], rows);
    section("What the policy chose", Accuracy::Exact, &lead.unwrap_or_default(), body)
}
