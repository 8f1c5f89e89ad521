//! Formats a diagnosis for the terminal.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::{AnsiColor, Style};
use lockstep_model::inspection::{RankInspection, WaitState};
use lockstep_model::verdict::{HangDiagnosis, RankGroup, Verdict};
use lockstep_text::figures::{percent, plural, seconds};
use lockstep_text::terminal::{BOLD, DIM, PLAIN, fit, printable, wrap};

use super::diagnosis::JobDiagnosis;
use super::words;

const WIDTH: usize = 80;
const MAX_GROUPS: usize = 12;
/// The most ranks of a group whose peers are listed.
const MAX_PEERS: usize = 4;
const MAX_WORLDS: usize = 4;

#[derive(Default)]
struct Paragraphs(String);

impl Paragraphs {
    /// Adds a wrapped paragraph. Control characters are replaced, since it may quote a user's text.
    fn write(&mut self, indent: usize, style: Style, paragraph: &str) {
        let lines = wrap(printable(paragraph).split(' '), WIDTH - indent);
        self.0.extend(lines.iter().map(|line| format!("{:indent$}{style}{line}{style:#}\n", "")));
    }

    fn blank(&mut self) {
        self.0.push('\n');
    }
}

pub(super) fn render(diagnosis: &JobDiagnosis) -> String {
    let JobDiagnosis { job, inspection, worlds, silent } = diagnosis;
    let mut text = Paragraphs::default();
    for world in worlds.iter().take(MAX_WORLDS) {
        let ranks = inspection.ranks.iter().filter(|rank| rank.world == world.world);
        if worlds.len() > 1 {
            text.write(0, DIM, &format!("MPI world {}", world.world));
        }
        write_world(&mut text, world, &ranks.map(|rank| (rank.rank, rank)).collect());
    }
    if let Some(more @ 1..) = worlds.len().checked_sub(MAX_WORLDS) {
        text.write(0, PLAIN, &format!("--json has {}.", plural(more, "more world")));
    }
    for (node, reason) in silent {
        text.write(0, PLAIN, &format!("! Node {node} did not answer: {reason}"));
    }
    let hosts: BTreeSet<&str> = inspection.ranks.iter().map(|rank| &*rank.host).collect();
    let place = match hosts.first() {
        Some(host) if hosts.len() == 1 => fit(host, 32),
        _ => plural(hosts.len(), "node"),
    };
    let program = fit(inspection.program.as_deref().unwrap_or("the job"), 32);
    let name = job.as_ref().map_or(program.clone(), |job| format!("job {job} ({program})"));
    let (ranks, time) = (plural(inspection.ranks.len(), "rank"), seconds(inspection.watched_s));
    text.write(0, DIM, &format!("Watched {ranks} of {name} on {place} for {time}."));
    text.0
}

fn write_world(
    text: &mut Paragraphs,
    world: &HangDiagnosis,
    ranks: &BTreeMap<u32, &RankInspection>,
) {
    let colour = match world.verdict {
        Verdict::Deadlock | Verdict::Stalled => AnsiColor::Red,
        Verdict::Healthy | Verdict::Finished => AnsiColor::Green,
        _ => AnsiColor::Yellow,
    };
    let headline = format!("{}: {}", words::title(world.verdict), words::summary(world));
    text.write(0, colour.on_default().bold(), &headline);

    // Show the culprits' groups first, so that the limit on groups does not cut them off.
    let is_culprit = |it: &&RankGroup| {
        world.culprits.iter().take(MAX_GROUPS).any(|rank| it.ranks.contains(rank))
    };
    let (culprits, others): (Vec<_>, Vec<_>) = world.groups.iter().partition(is_culprit);
    for &shown in culprits.iter().chain(&others).take(MAX_GROUPS) {
        text.blank();
        let members: Vec<_> = shown.ranks.iter().filter_map(|it| ranks.get(it).copied()).collect();
        group(text, shown, &members);
    }
    if let Some(more @ 1..) = world.groups.len().checked_sub(MAX_GROUPS) {
        text.blank();
        text.write(2, PLAIN, &format!("--json has {}.", plural(more, "more group")));
    }
    if !world.unseen.is_empty() {
        text.blank();
        let unseen = words::ranks(&world.unseen);
        text.write(2, BOLD, &format!("{unseen}: not seen; on another machine, or ended"));
    }
    if let Some(advice) = words::advice(world) {
        text.blank();
        text.write(0, PLAIN, advice);
    }
    text.blank();
}

fn group(text: &mut Paragraphs, group: &RankGroup, members: &[&RankInspection]) {
    let Some(first) = members.first() else { return };
    text.write(2, BOLD, &format!("{}: {}", words::ranks(&group.ranks), words::doing(group)));
    if let Some(wait) = &first.wait {
        let exchange =
            |rank: &&RankInspection| Some((rank.rank, words::exchange(rank.wait.as_ref()?)?));
        let exchanges: Vec<(u32, String)> = members.iter().filter_map(exchange).collect();
        match &*exchanges {
            [] => text.write(4, PLAIN, &words::collective_wait(group, wait)),
            [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => {
                text.write(4, PLAIN, &format!("waiting {first}"));
            }
            _ => {
                for (rank, exchange) in exchanges.iter().take(MAX_PEERS) {
                    text.write(4, PLAIN, &format!("rank {rank} waits {exchange}"));
                }
                if let Some(more @ 1..) = exchanges.len().checked_sub(MAX_PEERS) {
                    text.write(4, PLAIN, &format!("and {more} more, which --json lists"));
                }
            }
        }
        if members.iter().any(|rank| rank.has_other_threads) {
            text.write(4, PLAIN, "another thread may yet call MPI");
        }
    } else if let Some(obstacle) = &first.obstacle {
        text.write(4, PLAIN, obstacle);
    } else {
        let shares: Vec<f64> = members.iter().filter_map(|rank| rank.mpi_share).collect();
        let mean = shares.iter().sum::<f64>() / shares.len() as f64;
        if group.state == WaitState::Progressing && !shares.is_empty() {
            text.write(
                4,
                PLAIN,
                &format!("about {} of the time in MPI", percent(mean).replace('<', "")),
            );
        }
    }
    for (depth, frame) in group.frames.iter().enumerate() {
        let (word, style) = if depth == 0 { ("at", PLAIN) } else { ("from", DIM) };
        text.write(4, style, &format!("{word} {frame}"));
    }
    let whose = if members.len() > 1 { format!("rank {} is ", first.rank) } else { String::new() };
    text.write(4, DIM, &format!("{whose}process {} on {}", first.pid, fit(&first.host, 32)));
}

#[cfg(test)]
mod tests {
    use lockstep_model::Location;
    use lockstep_model::inspection::{Communicator, Inspection, PeerAndTag, Wait, WaitPeer};

    use super::*;

    #[test]
    fn a_ring_of_ten_thousand_fits_on_a_screen_and_names_stay_text() {
        let frame = Location { function: Some("\x1b[2Jhalo".into()), ..Location::default() };
        let rank = |rank| RankInspection {
            rank,
            world_size: Some(10_000),
            state: WaitState::Blocked,
            function: Some("MPI_Recv".into()),
            wait: Some(Wait {
                communicator: Communicator::World,
                from: Some(PeerAndTag { peer: WaitPeer::Rank((rank + 1) % 10_000), tag: Some(7) }),
                bytes: Some(8),
                ..Wait::default()
            }),
            for_s: 61.29,
            frames: vec![frame.clone()],
            ..RankInspection::default()
        };
        let inspection =
            Inspection { ranks: (0..10_000).map(rank).collect(), ..Inspection::default() };
        let text = render(&JobDiagnosis::new(None, inspection, Vec::new()));
        let text = anstream::adapter::strip_str(&text).to_string();
        assert!(text.lines().count() <= 24 && text.lines().all(|it| it.chars().count() <= 80));
        for expected in [
            "Deadlock: 10000 ranks wait for each other in a cycle: 0 → 1 → 2",
            "ranks 0-9999: in MPI_Recv for at least 61.2 s",
            "rank 3 waits to receive from rank 4 (tag 7)",
            "at ?[2Jhalo",
        ] {
            assert!(text.contains(expected), "{expected} is not in\n{text}");
        }
    }
}
