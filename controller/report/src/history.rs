//! The cells of a history's rows, which the table and the page share.

use lockstep_model::{Accuracy, HistoryRow};
use lockstep_text::figures::{count, percent, plural};
use lockstep_text::terminal::fit;

/// Core-hours, with digits enough for a job of a few seconds.
pub fn hours(hours: f64) -> String {
    match hours {
        100.0.. => count(hours.round() as u64),
        1.0.. => format!("{hours:.1}"),
        _ => format!("{hours:.4}"),
    }
}

/// A row's key, user, program, jobs, core-hours, useful share, wasted, hung, lent and borrowed
/// core-hours, slowdown, and main cause.
pub fn cells(row: &HistoryRow) -> [String; 12] {
    let accuracy = if row.incomplete_jobs > 0 { Accuracy::Incomplete } else { Accuracy::Estimated };
    let text = |text: &Option<String>| fit(text.as_deref().unwrap_or_default(), 40);
    let if_any = |accuracy: Accuracy, it: f64| {
        if it > 0.0 { accuracy.mark(hours(it)) } else { String::new() }
    };
    [
        fit(&row.key, 40),
        text(&row.user),
        text(&row.program),
        count(row.jobs),
        accuracy.mark(hours(row.core_hours)),
        Accuracy::Estimated.mark(percent(row.useful)),
        accuracy.mark(hours(row.wasted_core_hours)),
        if_any(Accuracy::Incomplete, row.hung_core_hours),
        if_any(Accuracy::Estimated, row.lent_core_hours),
        if_any(Accuracy::Estimated, row.borrowed_core_hours),
        slowdown(row).unwrap_or_default(),
        text(&row.main_cause),
    ]
}

/// A slowdown that cannot be told from none is given as a bound, as in a job's summary.
fn slowdown(row: &HistoryRow) -> Option<String> {
    let (slowdown, [low, high]) = row.slowdown.zip(row.slowdown_range)?;
    Some(match low > 0.0 {
        true => Accuracy::Estimated.mark(format!("{:.1}%", slowdown * 100.0)),
        false => format!("≤{:.1}%", (high - slowdown.min(0.0)) * 100.0),
    })
}

/// A sentence on all jobs together.
pub fn headline(total: &HistoryRow) -> String {
    if total.jobs == 0 {
        return "No MPI job has ended in this time.".into();
    }
    let [.., all, _, wasted, hung, lent, _, slowdown, _] = cells(total);
    let in_hangs = if hung.is_empty() { hung } else { format!(", {hung} of them in hangs") };
    let jobs = plural(total.jobs as usize, "job");
    let mut text = format!("{jobs} wasted {wasted} of {all} core-hours{in_hangs}.");
    if !lent.is_empty() {
        let cost =
            if slowdown.is_empty() { slowdown } else { format!(", at a slowdown of {slowdown}") };
        text += &format!(" Scavengers got {lent} of them{cost}.");
    } else if total.lendable_core_hours >= total.core_hours / 100.0 {
        text +=
            &format!(" Scavenging could use about {} of them.", hours(total.lendable_core_hours));
    }
    text
}
