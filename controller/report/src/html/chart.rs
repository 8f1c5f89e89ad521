//! Bars, columns and heat maps. Marks are SVG that stretches; labels are HTML that does not.

use lockstep_model::Accuracy;
use lockstep_text::figures::{percent, seconds};
use maud::{Markup, html};

use crate::analysis::time_split::{TimeCategory, TimeSplit};
use crate::figures::ratio;

/// Labels, each at a fraction of the way along an axis, from the left or from the bottom.
pub type Ticks = Vec<(f64, String)>;

/// A part with less than this share has no place in a key.
const VISIBLE: f64 = 0.0005;

pub fn class(part: TimeCategory) -> &'static str {
    match part {
        TimeCategory::Compute => "compute",
        TimeCategory::PointToPoint => "p2p",
        TimeCategory::Collective => "coll",
        TimeCategory::Io => "io",
        TimeCategory::OtherMpi => "other",
        TimeCategory::Frozen => "frozen",
    }
}

fn length(fraction: f64) -> String {
    format!("{:.2}%", fraction.clamp(0.0, 1.0) * 100.0)
}

pub fn visible(split: TimeSplit) -> impl Iterator<Item = TimeCategory> {
    TimeCategory::ALL.into_iter().filter(move |&part| split.share(part) >= VISIBLE)
}

/// Such as `compute 80%, collectives 20%`.
pub fn describe(split: TimeSplit, accuracy: Accuracy) -> String {
    let part = |part: TimeCategory| {
        format!("{} {}", part.name(), accuracy.mark(percent(split.share(part))))
    };
    visible(split).map(part).collect::<Vec<_>>().join(", ")
}

/// The colours of the parts that `split` has. With a `accuracy`, their shares too.
pub fn key(split: TimeSplit, accuracy: Option<Accuracy>, more: Markup) -> Markup {
    html! {
        ul.key {
            @for part in visible(split) {
                li {
                    i class=(class(part)) {} (part.name())
                    @if let Some(accuracy) = accuracy { " " b { (accuracy.mark(percent(split.share(part)))) } }
                }
            }
            (more)
        }
    }
}

/// A bar of several parts, which `full_s` would fill.
pub fn bar(split: TimeSplit, full_s: f64, accuracy: Accuracy) -> Markup {
    html! {
        .bar role="img" title=(describe(split, accuracy)) {
            @for part in visible(split) {
                i class=(class(part)) style={ "width:" (length(ratio(split[part], full_s))) } {}
            }
        }
    }
}

/// A bar of one colour, on a track.
pub fn meter(fraction: f64, class: &str) -> Markup {
    html! { .bar.track { i class=(class) style={ "width:" (length(fraction)) } {} } }
}

/// Round values from 0 to `end`, about five, and no closer together than `finest`.
fn round_values(end: f64, finest: f64) -> impl Iterator<Item = f64> {
    let rough = (end / 6.0).max(finest);
    let decade = 10f64.powf(rough.log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * decade);
    let step = steps.find(|&step| step >= rough).unwrap_or(10.0 * decade);
    (0..=6).map(move |index| f64::from(index) * step).take_while(move |&value| value <= end)
}

pub fn time_ticks(end_s: f64) -> Ticks {
    let units = [(3600.0, "h", 3.0), (60.0, "min", 10.0), (1.0, "s", 3.0), (1e-3, "ms", 3.0)];
    let unit = units.into_iter().find(|(unit, _, least)| end_s >= least * unit);
    let (unit, name, _) = unit.unwrap_or((1e-6, "µs", 0.0));
    let label = |value: f64| if value > 0.0 { format!("{value:.0} {name}") } else { seconds(0.0) };
    round_values(end_s / unit, 1.0).map(|it| (ratio(it * unit, end_s), label(it))).collect()
}

pub fn share_ticks(top: f64) -> Ticks {
    let tick = |value: f64| (ratio(value, top * 100.0), format!("{value:.0}%"));
    round_values(top * 100.0, 1.0).map(tick).collect()
}

/// For `count` things side by side, which take `slots` places; a power of two apart, like hosts.
pub fn index_ticks(count: u64, slots: u64, label: impl Fn(u64) -> String) -> Ticks {
    let step = count.div_ceil(8).next_power_of_two();
    let indexes = (0..count.div_ceil(step)).map(|nth| nth * step);
    indexes.map(|index| ((index as f64 + 0.5) / slots as f64, label(index))).collect()
}

/// The same ticks from the top down.
pub fn downwards(ticks: Ticks) -> Ticks {
    ticks.into_iter().map(|(at, label)| (1.0 - at, label)).collect()
}

pub struct Plot<'a> {
    /// For those who cannot see it.
    pub label: &'a str,
    pub class: &'a str,
    /// The width and height in the units of its marks.
    pub size: [f64; 2],
    pub x: Ticks,
    pub y: Ticks,
    pub x_title: &'a str,
    pub y_title: &'a str,
}

impl Plot<'_> {
    pub fn draw(&self, marks: Markup) -> Markup {
        let view = format!("0 0 {:.3} {:.3}", self.size[0], self.size[1]);
        html! {
            figure class={ "plot " (self.class) } {
                .y-title { (self.y_title) }
                .y { @for (at, text) in &self.y { span style={ "bottom:" (length(*at)) } { (text) } } }
                .area {
                    @for (at, _) in &self.y { hr style={ "bottom:" (length(*at)) }; }
                    svg viewBox=(view) preserveAspectRatio="none" role="img" aria-label=(self.label) {
                        (marks)
                    }
                }
                .x { @for (at, text) in &self.x { span style={ "left:" (length(*at)) } { (text) } } }
                .x-title { (self.x_title) }
            }
        }
    }
}

/// The height of a plot of [`column`]s.
pub const HEIGHT: f64 = 100.0;

/// Parts stacked in place `x`, with `gap` of it left free. A total of 1 reaches the top.
pub fn column(x: usize, gap: f64, split: TimeSplit, tip: &str) -> Markup {
    // Each part is drawn down to the axis, the highest first, so that no seam shows between two.
    let parts = TimeCategory::ALL.into_iter().rev().filter(|&part| split[part] > 0.0);
    html! {
        g {
            title { (tip) }
            @for part in parts {
                @let below = TimeCategory::ALL.into_iter().filter(|&other| other <= part);
                @let top = HEIGHT * below.map(|other| split[other]).sum::<f64>();
                rect class=(class(part)) x=(x as f64 + gap / 2.0) width=(1.0 - gap)
                    y=(format!("{:.2}", HEIGHT - top)) height=(format!("{top:.2}")) {}
            }
        }
    }
}

/// A cell of a heat map, with a `heat` from 0 to 1.
pub fn cell(x: u64, y: u64, heat: f64, tip: &str) -> Markup {
    let opacity = format!("{:.2}", heat.clamp(0.0, 1.0));
    html! { rect x=(x) y=(y) width="1" height="1" opacity=(opacity) { title { (tip) } } }
}

/// What a heat map's palest and deepest colours stand for.
pub fn scale(class: &str, low: &str, high: &str) -> Markup {
    html! { p class={ "scale " (class) } { (low) i {} (high) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_in_one_unit() {
        let labels = |ticks: Ticks| ticks.into_iter().map(|it| it.1).collect::<Vec<_>>().join("|");
        assert_eq!(labels(time_ticks(4.2)), "0 s|1 s|2 s|3 s|4 s");
        assert_eq!(labels(time_ticks(0.35)), "0 s|100 ms|200 ms|300 ms");
        assert_eq!(labels(time_ticks(1900.0)), "0 s|10 min|20 min|30 min");
        assert_eq!(labels(time_ticks(0.0)), "0 s");
        assert_eq!(labels(index_ticks(20, 20, |index| index.to_string())), "0|4|8|12|16");
    }
}
