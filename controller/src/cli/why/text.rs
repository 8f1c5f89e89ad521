//! A diagnosis laid out for people.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::{AnsiColor, Style};
use lockstep_model::look::{RankLook, Stance};
use lockstep_model::verdict::{Finding, Group, Verdict};
use lockstep_report::summary::figures::{fit, percent, plural, seconds};
use lockstep_text::printable;

use super::diagnosis::Diagnosis;
use super::words;

const WIDTH: usize = 80;
const MOST_GROUPS: usize = 12;
/// The most ranks of a group whose peers are listed.
const MOST_PEERS: usize = 4;
const MOST_WORLDS: usize = 4;

const PLAIN: Style = Style::new();
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

#[derive(Default)]
struct Text(String);

impl Text {
    /// Adds a paragraph, which may quote a user's text.
    fn write(&mut self, indent: usize, style: Style, paragraph: &str) {
        let mut lines: Vec<String> = Vec::new();
        for word in printable(paragraph).split(' ') {
            match lines.last_mut() {
                Some(line) if indent + line.chars().count() + word.chars().count() < WIDTH => {
                    line.extend([" ", word]);
                }
                _ => lines.push(word.into()),
            }
        }
        self.0.extend(lines.iter().map(|line| format!("{:indent$}{style}{line}{style:#}\n", "")));
    }

    fn blank(&mut self) {
        self.0.push('\n');
    }
}

pub(super) fn render(diagnosis: &Diagnosis) -> String {
    let Diagnosis { job, look, findings, silent } = diagnosis;
    let mut text = Text::default();
    for finding in findings.iter().take(MOST_WORLDS) {
        let ranks = look.ranks.iter().filter(|rank| rank.world == finding.world);
        if findings.len() > 1 {
            text.write(0, DIM, &format!("MPI world {}", finding.world));
        }
        world(&mut text, finding, &ranks.map(|rank| (rank.rank, rank)).collect());
    }
    if let Some(more @ 1..) = findings.len().checked_sub(MOST_WORLDS) {
        text.write(0, PLAIN, &format!("--json has {}.", plural(more, "more world")));
    }
    for (node, reason) in silent {
        text.write(0, PLAIN, &format!("! Node {node} did not answer: {reason}"));
    }
    let hosts: BTreeSet<&str> = look.ranks.iter().map(|rank| &*rank.host).collect();
    let place = match hosts.first() {
        Some(host) if hosts.len() == 1 => fit(host, 32),
        _ => plural(hosts.len(), "node"),
    };
    let program = fit(look.program.as_deref().unwrap_or("the job"), 32);
    let name = job.as_ref().map_or(program.clone(), |job| format!("job {job} ({program})"));
    let (ranks, time) = (plural(look.ranks.len(), "rank"), seconds(look.watched_s));
    text.write(0, DIM, &format!("Watched {ranks} of {name} on {place} for {time}."));
    text.0
}

fn world(text: &mut Text, finding: &Finding, ranks: &BTreeMap<u32, &RankLook>) {
    let colour = match finding.verdict {
        Verdict::Deadlock | Verdict::Stalled => AnsiColor::Red,
        Verdict::Healthy | Verdict::Finished => AnsiColor::Green,
        _ => AnsiColor::Yellow,
    };
    let headline = format!("{}: {}", words::title(finding.verdict), words::summary(finding));
    text.write(0, colour.on_default().bold(), &headline);

    // The few ranks that the others wait for must not be the ones that are left out.
    let is_culprit =
        |it: &&Group| finding.culprits.iter().take(MOST_GROUPS).any(|rank| it.ranks.contains(rank));
    let (culprits, others): (Vec<_>, Vec<_>) = finding.groups.iter().partition(is_culprit);
    for &shown in culprits.iter().chain(&others).take(MOST_GROUPS) {
        text.blank();
        let members: Vec<_> = shown.ranks.iter().filter_map(|it| ranks.get(it).copied()).collect();
        group(text, shown, &members);
    }
    if let Some(more @ 1..) = finding.groups.len().checked_sub(MOST_GROUPS) {
        text.blank();
        text.write(2, PLAIN, &format!("--json has {}.", plural(more, "more group")));
    }
    if !finding.unseen.is_empty() {
        text.blank();
        let unseen = words::ranks(&finding.unseen);
        text.write(2, BOLD, &format!("{unseen}: not seen; on another machine, or ended"));
    }
    if let Some(advice) = words::advice(finding) {
        text.blank();
        text.write(0, PLAIN, advice);
    }
    text.blank();
}

fn group(text: &mut Text, group: &Group, members: &[&RankLook]) {
    let Some(first) = members.first() else { return };
    text.write(2, BOLD, &format!("{}: {}", words::ranks(&group.ranks), words::doing(group)));
    if let Some(wait) = &first.wait {
        let exchange = |rank: &&RankLook| Some((rank.rank, words::exchange(rank.wait.as_ref()?)?));
        let exchanges: Vec<(u32, String)> = members.iter().filter_map(exchange).collect();
        match &*exchanges {
            [] => text.write(4, PLAIN, &words::gathering(group, wait)),
            [(_, first), rest @ ..] if rest.iter().all(|(_, other)| other == first) => {
                text.write(4, PLAIN, &format!("waiting {first}"));
            }
            _ => {
                for (rank, exchange) in exchanges.iter().take(MOST_PEERS) {
                    text.write(4, PLAIN, &format!("rank {rank} waits {exchange}"));
                }
                if let Some(more @ 1..) = exchanges.len().checked_sub(MOST_PEERS) {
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
        if group.stance == Stance::Progressing && !shares.is_empty() {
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
    use lockstep_model::look::{Communicator, Envelope, Look, Peer, Wait};

    use super::*;

    #[test]
    fn a_ring_of_ten_thousand_fits_on_a_screen_and_names_stay_text() {
        let frame = Location { function: Some("\x1b[2Jhalo".into()), ..Location::default() };
        let rank = |rank| RankLook {
            rank,
            world_size: Some(10_000),
            stance: Stance::Blocked,
            function: Some("MPI_Recv".into()),
            wait: Some(Wait {
                communicator: Communicator::World,
                from: Some(Envelope { peer: Peer::Rank((rank + 1) % 10_000), tag: Some(7) }),
                bytes: Some(8),
                ..Wait::default()
            }),
            for_s: 61.29,
            frames: vec![frame.clone()],
            ..RankLook::default()
        };
        let look = Look { ranks: (0..10_000).map(rank).collect(), ..Look::default() };
        let text = render(&Diagnosis::new(None, look, Vec::new()));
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
