//! The plot of a simulation: four panels of bars, each from zero.

use lockstep_place::Algorithm;
use maud::{Markup, html};

use super::format::change;
use super::picture;
use super::simulation::AlgorithmScore;

const PANEL: usize = 440;
const ROW: usize = 24;
const NAMES: usize = 68;
const MAX_BAR: f64 = 220.0;

struct Panel {
    heading: &'static str,
    value: fn(&AlgorithmScore) -> Option<f64>,
    /// Whether the values are percentages. A percentage change of those would confuse, so none is shown.
    is_share: bool,
}

const PANELS: [Panel; 4] = [
    Panel { heading: "Mean cost, in effective hops", value: |it| it.mean_cost, is_share: false },
    Panel {
        heading: "Modelled run time, in hours",
        value: |it| Some(it.times.run_time_s / 3600.0),
        is_share: false,
    },
    Panel {
        heading: "Modelled wait, in hours",
        value: |it| Some(it.times.wait_s / 3600.0),
        is_share: false,
    },
    Panel {
        heading: "Modelled utilisation",
        value: |it| Some(it.times.utilisation * 100.0),
        is_share: true,
    },
];

pub fn draw(title: &str, subtitle: &str, scores: &[AlgorithmScore]) -> String {
    let height = 44 + ROW * scores.len();
    let marks = html! {
        @for (index, panel) in PANELS.iter().enumerate() {
            @let (x, y) = (20 + index % 2 * PANEL, 92 + index / 2 * height);
            g font-size="13" transform={ "translate(" (x) " " (y) ")" } { (panel.draw(scores)) }
        }
    };
    picture::svg(title, subtitle, 40 + 2 * PANEL, 80 + 2 * height, marks)
}

impl Panel {
    fn draw(&self, scores: &[AlgorithmScore]) -> Markup {
        let values: Vec<Option<f64>> = scores.iter().map(self.value).collect();
        let least_scale = if self.is_share { 100.0 } else { f64::MIN_POSITIVE };
        let scale = values.iter().flatten().copied().fold(least_scale, f64::max);
        html! {
            text font-weight="bold" { (self.heading) }
            @for (row, (score, value)) in scores.iter().zip(&values).enumerate() {
                @let y = 12 + row * ROW;
                @let length = (value.unwrap_or(0.0) / scale * MAX_BAR).round() as usize;
                @let colour = if score.algorithm == Algorithm::Search { "#1d63c4" } else { "#9fb3c8" };
                text y=(y + 13) { (score.algorithm.name()) }
                rect x=(NAMES) y=(y) width=(length) height="17" fill=(colour) {}
                text x=(NAMES + length + 6) y=(y + 13) {
                    @match *value {
                        None => "no comm job has two nodes",
                        Some(share) if self.is_share => (format!("{share:.1}%")),
                        Some(value) => {
                            (format!("{value:.*}", if scale < 1000.0 { 1 } else { 0 }))
                            tspan dx="8" fill="#52606d" { (change(value, values[0].unwrap_or(0.0))) }
                        }
                    }
                }
            }
        }
    }
}
