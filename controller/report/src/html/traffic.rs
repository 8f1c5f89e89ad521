//! The section on point-to-point traffic: a heat map of senders by receivers, and the heaviest
//! pairs.

use std::cmp::Reverse;

use lockstep_model::{Accuracy, Flow, Quantity};
use lockstep_text::figures::{bytes, percent, rough_count};
use maud::{Markup, html};

use super::chart::{self, Plot, cell};
use super::elements::{absent, facts, section, table};
use crate::analysis::traffic::WorldTraffic;
use crate::figures::show_count;
use crate::report::JobReport;

const TITLE: &str = "Traffic matrix";
/// The most cells along a side of the heat map. Larger jobs have several ranks to a cell.
const MAX_SIDE: u64 = 96;
const MAX_PAIRS: usize = 8;
/// The opacity of the cell with the least traffic, which must still differ visibly from no traffic.
const FAINTEST: f64 = 0.2;

pub fn matrix(job: &JobReport) -> Markup {
    let Some(matrix) = WorldTraffic::of(job) else {
        return absent(TITLE, "No point-to-point message between known ranks was recorded.");
    };
    let width = matrix.size.div_ceil(MAX_SIDE).next_power_of_two();
    let mut lead = String::from("Point-to-point messages; collectives are not in it.");
    if width > 1 {
        lead += &format!(" A cell is the sum over {width} × {width} ranks.");
    }
    if job.worlds().count() > 1 {
        lead += &format!(" This is world {}, which sent the most.", matrix.world[0].world);
    }
    if matrix.missing > 0 {
        let missing = rough_count(matrix.missing);
        lead += &format!(" Messages to ranks that are not known are left out: {missing}.");
    }

    let [messages, sent] = cells(matrix.total(), matrix.accuracy);
    let crossing = matrix.between_hosts().filter(|&share| share > 0.0);
    let crossing = crossing.map(|share| matrix.accuracy.of_ratio().mark(percent(share)));
    let totals = [("Messages", messages), ("Sent", sent)];
    let mut pairs: Vec<_> = matrix.flows.iter().collect();
    pairs.sort_by_key(|(_, flow)| Reverse(matrix.weight(*flow)));
    let rows = pairs.iter().take(MAX_PAIRS).map(|([from, to], flow)| {
        html! { td { (from) " → " (to) } @for it in cells(*flow, matrix.accuracy) { td.n { (it) } } }
    });
    let body = html! {
        .pair {
            .small[matrix.size <= 4] { (heat_map(&matrix, width)) }
            div {
                (facts(totals.into_iter().chain(crossing.map(|share| ("Between hosts", share)))))
                (table(&["Heaviest pairs", ">Messages", ">Sent"], rows))
            }
        }
    };
    section(TITLE, matrix.accuracy, &lead, body)
}

fn cells(flow: Flow, accuracy: Accuracy) -> [String; 2] {
    [
        show_count(Quantity::new(flow.messages, accuracy)),
        Quantity::new(flow.bytes, accuracy).show(bytes),
    ]
}

fn heat_map(matrix: &WorldTraffic, width: u64) -> Markup {
    let (blocks, side) = (matrix.blocks(width), matrix.size.div_ceil(width));
    let weights = || blocks.values().map(|flow| matrix.weight(*flow).max(1));
    let most = weights().max().unwrap_or(1);
    // The scale spans at least a factor of ten, so that nearly equal cells look nearly equal.
    let least = weights().min().unwrap_or(1).min(most / 10).max(1);
    let heat = |flow: Flow| match most > least {
        true => (matrix.weight(flow).max(1) as f64 / least as f64).log(most as f64 / least as f64),
        false => 1.0,
    };
    let ranks = |block: u64| match width {
        1 => block.to_string(),
        _ => format!("{}–{}", block * width, ((block + 1) * width).min(matrix.size) - 1),
    };
    let ticks = || chart::index_ticks(matrix.size, side * width, |rank| rank.to_string());
    let plot = Plot {
        label: "What each rank sent to each other",
        class: "heat sent square",
        size: [side as f64; 2],
        x: ticks(),
        y: chart::downwards(ticks()),
        x_title: "Receiver",
        y_title: "Sender",
    };
    let marks = html! {
        @for (&[from, to], &flow) in &blocks {
            @let [messages, sent] = cells(flow, matrix.accuracy);
            @let tip = format!("{} → {}: {sent} in {messages} messages", ranks(from), ranks(to));
            (cell(to, from, FAINTEST + (1.0 - FAINTEST) * heat(flow), &tip))
        }
    };
    let [low, high] = [least, most].map(|weight| match matrix.by_bytes {
        true => bytes(weight),
        false => rough_count(weight),
    });
    let unit = if matrix.by_bytes { "" } else { " messages" };
    html! { (plot.draw(marks)) (chart::scale("sent", &low, &format!("{high}{unit}, log scale"))) }
}
