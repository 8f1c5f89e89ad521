//! A network as SVG: a box for each switch, inside the one above it, and a square for each node.
//! Boxes wrap like words, so that hundreds of leaves stay legible.

use std::fmt::Write;

use lockstep_place::{NodeId, Topology};
use lockstep_text::figures::plural;
use lockstep_text::terminal::fit;
use maud::{Markup, html};

use super::outline::Outline;

const PAGE: usize = 1280;
const MARGIN: usize = 20;
const PADDING: usize = 8;
const GAP: usize = 6;
const LABEL: usize = 22;
/// The distance from one node's square to the next, in pixels.
const PITCH: usize = 10;
/// The width of one character of a label, in pixels.
const GLYPH: usize = 7;

/// A kind of node, and its colour.
#[derive(Clone, Copy, PartialEq)]
pub struct Paint {
    pub meaning: &'static str,
    pub colour: &'static str,
}

/// Makes a whole SVG file from the shapes of a picture or plot, with a title above them.
pub fn svg(title: &str, subtitle: &str, width: usize, height: usize, marks: Markup) -> String {
    let page = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(width) height=(height) role="img"
            viewBox={ "0 0 " (width) " " (height) } font-family="sans-serif" fill="#1f2933" {
            title { (title) }
            rect width="100%" height="100%" fill="#fff" {}
            text x=(MARGIN) y="32" font-size="18" font-weight="bold" { (title) }
            text x=(MARGIN) y="52" font-size="13" fill="#52606d" { (subtitle) }
            (marks)
        }
    };
    page.into_string() + "\n"
}

/// Draws a network. `paint` gives each node its colour, and `key` is the legend, if any.
pub fn draw(
    topology: &Topology,
    (title, subtitle): (&str, &str),
    key: &[Paint],
    paint: &dyn Fn(NodeId) -> Paint,
) -> String {
    let painter = Painter { topology, paint };
    let room = PAGE - 2 * MARGIN;
    let body = flow(Outline::roots(topology).iter().map(|root| painter.switch(root, room)), room);
    let key = flow(key.iter().map(key_entry), room);
    let top = 66 + if key.height > 0 { key.height + GAP } else { 0 };
    let heading = (title.chars().count() * 11).max(subtitle.chars().count() * GLYPH);
    let width = body.width.max(key.width).max(heading) + 2 * MARGIN;
    let height = top + body.height + MARGIN;
    svg(
        title,
        subtitle,
        width,
        height,
        html! {
            g font-family="monospace" font-size="11.5" { (key.at(MARGIN, 66)) (body.at(MARGIN, top)) }
        },
    )
}

/// SVG shapes drawn from the origin, and the size of their bounding box.
struct Tile {
    width: usize,
    height: usize,
    marks: Markup,
}

impl Tile {
    fn at(self, x: usize, y: usize) -> Markup {
        html! { g transform={ "translate(" (x) " " (y) ")" } { (self.marks) } }
    }
}

/// Lays tiles out from left to right, in rows that are at most `room` wide.
fn flow(tiles: impl Iterator<Item = Tile>, room: usize) -> Tile {
    let (mut x, mut y, mut width, mut height, mut placed) = (0, 0, 0, 0, Vec::new());
    for tile in tiles {
        if x > 0 && x + tile.width > room {
            (x, y) = (0, height + GAP);
        }
        (width, height) = (width.max(x + tile.width), height.max(y + tile.height));
        let next = x + tile.width + GAP;
        placed.push(tile.at(x, y));
        x = next;
    }
    Tile { width, height, marks: html! { @for tile in placed { (tile) } } }
}

fn key_entry(paint: &Paint) -> Tile {
    let marks = html! {
        rect y="2" width="10" height="10" fill=(paint.colour) {}
        text x="15" y="11" { (paint.meaning) }
    };
    Tile { width: 28 + paint.meaning.len() * GLYPH, height: 16, marks }
}

struct Painter<'a> {
    topology: &'a Topology,
    paint: &'a dyn Fn(NodeId) -> Paint,
}

impl Painter<'_> {
    fn switch(&self, outline: &Outline, room: usize) -> Tile {
        let room = room.saturating_sub(2 * PADDING).max(20 * PITCH);
        let (size, detail) = (plural(outline.size, "node"), outline.detail(self.topology));
        let (label, inside, fill) = if outline.is_leaf() {
            (fit(&outline.name, 24), self.squares(outline.nodes, room), "#fff")
        } else {
            let children = outline.children.iter().map(|child| self.switch(child, room));
            let label = format!("{} · {size} {detail}", outline.name);
            (fit(label.trim_end(), room / GLYPH), flow(children, room), "#3e6fa814")
        };
        let width = inside.width.max(label.chars().count() * GLYPH) + 2 * PADDING;
        let height = LABEL + inside.height + PADDING;
        let marks = html! {
            title { (outline.name) ", " (size) " " (detail) }
            rect width=(width) height=(height) rx="5" fill=(fill) stroke="#b4c2d3" {}
            text x=(PADDING) y="15" font-weight=[(!outline.is_leaf()).then_some("bold")] { (label) }
            (inside.at(PADDING, LABEL))
        };
        Tile { width, height, marks }
    }

    /// Draws a square for each node. All squares of one colour share a `<path>`, to keep the file small.
    fn squares(&self, nodes: &[NodeId], room: usize) -> Tile {
        let usual =
            if nodes.len().is_multiple_of(8) && !nodes.len().is_multiple_of(10) { 8 } else { 10 };
        let columns = (usual * ((2 * nodes.len()).isqrt() / usual).max(1)).min(room / PITCH);
        let mut paths: Vec<(Paint, String)> = Vec::new();
        for (index, &node) in nodes.iter().enumerate() {
            let paint = (self.paint)(node);
            let place = paths.iter().position(|(used, _)| *used == paint).unwrap_or_else(|| {
                paths.push((paint, String::new()));
                paths.len() - 1
            });
            let (x, y) = (index % columns * PITCH, index / columns * PITCH);
            let _ = write!(paths[place].1, "M{x} {y}h8v8h-8z");
        }
        Tile {
            width: columns * PITCH - 2,
            height: (nodes.len().div_ceil(columns) * PITCH).saturating_sub(2),
            marks: html! { @for (paint, path) in paths { path fill=(paint.colour) d=(path) {} } },
        }
    }
}
