//! The table of the calls that took the most time.

use super::figures::{Trust, bytes, count, fit, percent, seconds};
use super::{DIM, Page};
use crate::JobReport;
use crate::analysis::calls::{Sum, by_function};

const ROWS: usize = 6;

pub(super) fn table(page: &mut Page, job: &JobReport) {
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
    let share_trust = Trust::exact_if(rows.iter().all(|(_, sum)| sum.time_trust == Trust::Exact));
    for (name, sum) in &rows {
        let calls = page.mark(sum.count_trust, count(sum.count, sum.count_trust));
        let time = page.mark(sum.time_trust, seconds(sum.time_s));
        let share = (all_s > 0.0).then(|| page.mark(share_trust, percent(sum.time_s / all_s)));
        let sent = sum.bytes.map(|sent| page.mark(sum.count_trust, bytes(sent)));
        let [share, sent] = [&share, &sent].map(|cell| cell.as_deref().unwrap_or("-"));
        page.line(layout([name, &calls, &time, share, sent]));
    }
}
