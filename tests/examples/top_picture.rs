//! Remakes `docs/images/top.svg` from a real run of an unbalanced LAMMPS job.
//!
//! As root: `cargo build && cargo run -p lockstep-tests --example top_picture`

use std::fmt::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use lockstep_tests::{Products, Rig, Route, Suite, Terminal, TestAgent, cmd};
use vt100::{Cell, Color, Screen};

const CELL: (u16, u16) = (9, 20);
const MARGIN: u16 = 16;
const PALETTE: [&str; 8] =
    ["#484f58", "#ff7b72", "#3fb950", "#d29922", "#58a6ff", "#bc8cff", "#39c5cf", "#e6edf3"];

fn main() -> ExitCode {
    Suite::default().topic("picture", |suite| suite.test("top", take)).main()
}

fn take(rig: &Rig) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let flags = ["--name", "node1", "--probe", "ebpf"];
    let agent = TestAgent::start_with(rig, &Products::built()?, Route::Ebpf, &flags)?;
    let mpirun = cmd!["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 4];
    let input = std::fs::read_to_string(root.join("xtask/src/bench/programs/slab.in"))?;
    std::fs::write(rig.path("slab.in"), input.replace("processors 2 1 1", "processors 2 2 1"))?;
    let lammps = cmd!["lmp", "-in", "slab.in", "-var", "steps", 1_000_000, "-var", "heavy", 1];
    rig.spawn(&mpirun.running(&lammps))?;
    agent.wait_for_ranks(4)?;

    let (mut terminal, _) = Terminal::run(rig, &agent.ask("top")?.args(["--interval", "300ms"]))?;
    terminal.wait_for(&["lmp"])?;
    terminal.resize(80, 22)?;
    terminal.press("\r")?;
    let picture = rig.eventually(|| {
        let screen = terminal.screen()?;
        let is_full = |row| {
            screen
                .cell(row, 79)
                .is_some_and(|cell| "█▒░".contains(cell.contents()) && cell.has_contents())
        };
        ensure!((0..24).any(is_full), "the history has not filled");
        svg(screen)
    })?;
    Ok(std::fs::write(root.join("docs/images/top.svg"), picture)?)
}

fn svg(screen: &Screen) -> Result<String> {
    let (rows, columns) = screen.size();
    let (width, height) = (columns * CELL.0 + 2 * MARGIN, rows * CELL.1 + 2 * MARGIN);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-size='15' \
         font-family='ui-monospace, Menlo, Consolas, \"DejaVu Sans Mono\", monospace'>\n\
         <rect width='100%' height='100%' rx='8' fill='#0d1117'/>\n"
    );
    for row in 0..rows {
        let cells: Vec<&Cell> = (0..columns).filter_map(|it| screen.cell(row, it)).collect();
        let (mut x, y) = (MARGIN, MARGIN + row * CELL.1);
        for run in cells.chunk_by(|a, b| style_of(a) == style_of(b)) {
            let (CellStyle { colour, is_bold, shade, is_blank }, length) =
                (style_of(run[0]), run.len() as u16 * CELL.0);
            let text: String = run.iter().map(|cell| cell.contents()).collect();
            let text = text.replace('&', "&amp;").replace('<', "&lt;");
            let weight = if is_bold { "bold" } else { "normal" };
            match shade {
                _ if is_blank => {}
                Some(shade) => writeln!(
                    svg,
                    "<rect x='{x}' y='{}' width='{length}' height='16' fill='{colour}' opacity='{shade}'/>",
                    y + 2
                )?,
                None => writeln!(
                    svg,
                    "<text x='{x}' y='{}' textLength='{length}' fill='{colour}' font-weight='{weight}'>{text}</text>",
                    y + 15
                )?,
            }
            x += length;
        }
    }
    Ok(svg + "</svg>\n")
}

#[derive(PartialEq)]
struct CellStyle {
    colour: &'static str,
    is_bold: bool,
    /// The opacity of a block character. Blocks are drawn as rectangles, since fonts leave gaps
    /// between them.
    shade: Option<f32>,
    is_blank: bool,
}

fn style_of(cell: &Cell) -> CellStyle {
    let colour = match cell.fgcolor() {
        Color::Idx(index) => PALETTE[usize::from(index) % PALETTE.len()],
        _ if cell.dim() => "#8b949e",
        _ => PALETTE[7],
    };
    let shades = [("█", 1.0), ("▒", 0.8), ("░", 0.6)];
    let shade = shades.iter().find(|(glyph, _)| *glyph == cell.contents()).map(|it| it.1);
    CellStyle { colour, is_bold: cell.bold(), shade, is_blank: cell.contents().trim().is_empty() }
}
