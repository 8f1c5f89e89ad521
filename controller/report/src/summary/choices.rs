//! What the policy chose, why, and what came of it.

use lockstep_sched::Mode;

use super::figures::{Trust, plural, seconds};
use super::page::Page;
use crate::Report;

pub fn lines(page: &mut Page, report: &Report) {
    if let Some(adaptive) = &report.sharing.adaptive {
        for (index, choice) in adaptive.modes.iter().enumerate() {
            let text = format!("{:>8}  {}", seconds(choice.time_s), reason(choice.mode));
            page.labelled(if index == 0 { "Chose" } else { "" }, text);
        }
        if let Some(gained_s) = adaptive.gained_s {
            let label = if gained_s < 0.0 { "Lost" } else { "Gained" };
            let time = page.mark(Trust::Estimate, seconds(gained_s.abs()));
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

pub fn reason(mode: Mode) -> &'static str {
    match mode {
        Mode::Interactive => "priority: an interactive job had work",
        Mode::Sharing => "sharing: jobs left the cores unused while they waited",
        Mode::Measuring => "slices: to measure each job's speed alone",
        Mode::NoGain => "slices: sharing was tried and did not pay",
        Mode::TightlyCoupled => "slices: a job called MPI too often to be parked",
        Mode::NeedsNotice => "slices: a job must be told before it is stopped",
        Mode::LittleWaiting => "slices: no job waited much",
        Mode::Sleeping => "no turns: a job slept",
        Mode::Uncontended => "no turns: at most one job could be frozen",
    }
}
