//! The table of the calls that took the most time.

use lockstep_model::Accuracy;
use lockstep_text::figures::{bytes, percent, seconds};
use lockstep_text::terminal::fit;

use super::page::{DIM, TextPage};
use crate::analysis::calls::{Sum, by_function};
use crate::figures::count_with;
use crate::report::JobReport;

const ROWS: usize = 6;

pub(super) fn table(page: &mut TextPage, job: &JobReport) {
    let mut functions = by_function(job);
    if functions.is_empty() {
        return;
    }

    // A last row for the rest is of use only if it stands for several.
    let rest = functions.split_off(if functions.len() > ROWS + 1 { ROWS } else { functions.len() });
    let mut rows: Vec<_> = functions.iter().map(|calls| (fit(calls.name, 28), calls.sum)).collect();
    let others = rest.iter().map(|calls| calls.sum).reduce(Sum::plus);
    rows.extend(others.map(|sum| (format!("{} others", rest.len()), sum)));

    let layout = |[name, calls, time, share, sent]: [&str; 5]| {
        format!("{name:<28}{calls:>16}{time:>11}{share:>9}{sent:>12}")
    };
    page.blank();
    page.line(format!("{DIM}{}{DIM:#}", layout(["All ranks", "calls", "time", "share", "sent"])));
    let all_s: f64 = rows.iter().map(|(_, sum)| sum.time_s).sum();
    let share_accuracy =
        Accuracy::exact_if(rows.iter().all(|(_, sum)| sum.time_accuracy == Accuracy::Exact));
    for (name, sum) in &rows {
        let calls = page.mark(sum.count_accuracy, count_with(sum.count, sum.count_accuracy));
        let time = page.mark(sum.time_accuracy, seconds(sum.time_s));
        let share = (all_s > 0.0).then(|| page.mark(share_accuracy, percent(sum.time_s / all_s)));
        let sent = sum.bytes.map(|sent| page.mark(sum.count_accuracy, bytes(sent)));
        let [share, sent] = [&share, &sent].map(|cell| cell.as_deref().unwrap_or("-"));
        page.line(layout([name, &calls, &time, share, sent]));
    }
}
