//! The report as one HTML page, with no script and nothing to fetch.
//!
//! Charts and tables have a greatest size, so a page stays small however many ranks there are.

mod calls;
mod chart;
mod compare;
mod overview;
mod parts;
mod placement;
#[cfg(test)]
mod tests;
mod time;
mod traffic;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub use self::compare::of_comparison;
use super::{JobReport, Report};
use crate::summary::figures::{fit, plural};

/// Even a mistake in escaping could neither run nor fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub fn of_report(report: &Report) -> String {
    match &report.jobs[..] {
        [only] => document(&only.name, html! { (job(only, true)) (overview::choices(report)) }),
        jobs => {
            let each = html! { @for it in jobs { (job(it, false)) } };
            document(&plural(jobs.len(), "job"), html! { (overview::jobs(report)) (each) })
        }
    }
}

fn job(job: &JobReport, is_alone: bool) -> Markup {
    html! {
        article id={ "job-" (job.id) } {
            (overview::header(job, is_alone))
            (overview::verdict(job))
            @if !job.ranks.is_empty() {
                (overview::efficiencies(job))
                (time::by_rank(job))
                (time::phases(job))
                (calls::functions(job))
                (calls::sites(job))
                (calls::distributions(job))
                (traffic::matrix(job))
                (placement::hosts(job))
            }
        }
    }
}

fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (fit(title, 100)) " · Lockstep" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                main { (body) }
                footer {
                    span { "~ marks an estimate, and ≥ a lower bound." }
                    span { "Made by Lockstep " (env!("CARGO_PKG_VERSION")) }
                }
            }
        }
    };
    page.into_string() + "\n"
}
