use lockstep_model::{CallTotals, JobTotals, Phase, RankTotals};

use super::job::Job;
use super::view::{Key, View};
use super::{Scene, list};

/// Every rank waits for rank `slow`.
fn job(id: &str, program: &str, size: u32, slow: u32) -> Job {
    let rank = |rank| {
        let mpi_s = if rank == slow { 10.0 } else { 60.0 };
        let call = CallTotals { count: 1000, time_s: mpi_s, exact: true, ..CallTotals::default() };
        RankTotals {
            rank,
            host: format!("n{}", rank / 100),
            phase: if rank == slow { Phase::Computing } else { Phase::Waiting },
            wall_s: 100.0,
            mpi_s,
            exact: true,
            calls: [("MPI_Allreduce".into(), call)].into(),
            ..RankTotals::default()
        }
    };
    let ranks = (0..size).map(rank).collect();
    let totals = JobTotals { program: Some(program.into()), ranks, ..JobTotals::default() };
    Job::new(id.into(), "ada".into(), vec![totals])
}

fn scene(jobs: Vec<Job>) -> Scene {
    Scene { jobs, silent: Vec::new() }
}

fn screen(view: &View) -> String {
    view.lines(80, 24).iter().map(|line| line.render(false) + "\n").collect()
}

#[test]
fn one_rank_in_ten_thousand_shows_without_colour() {
    let shown = screen(&View::new(scene(vec![job("7", "cfd", 10_000, 4321)]), Some("7".into())));
    let rows: Vec<_> =
        shown.lines().filter(|it| it.contains("░░░░") && !it.contains("MPI")).collect();
    assert_eq!(rows.concat().matches('█').count(), 1, "{shown}");
    assert_eq!(rows.concat().matches(['█', '░']).count(), 10_000_usize.div_ceil(14), "{shown}");
    for expected in
        ["14 ranks to a cell", "rank 4321 on n43 computes 90%, the others 40%", "10,000,000"]
    {
        assert!(shown.contains(expected), "{expected} is not in\n{shown}");
    }
}

#[test]
fn no_size_of_terminal_is_overrun() {
    let jobs =
        [0, 1, 9, 65, 700].map(|size| job(&size.to_string(), "模拟\x1b[2J模拟模拟模拟", size, 0));
    let mut view = View::new(scene(jobs.into()), None);
    for key in [Key::Back, Key::Open, Key::Down, Key::Down, Key::Down, Key::Down] {
        view.press(key);
        for (width, height) in [(1, 1), (2, 5), (20, 8), (40, 11), (80, 24), (300, 90)] {
            let lines = view.lines(width, height);
            assert_eq!(lines.len(), height);
            assert!(
                lines.iter().all(|it| it.width() <= width && !it.render(false).contains('\x1b'))
            );
        }
    }
}

#[test]
fn the_selection_stays_on_its_job_and_on_the_screen() {
    let jobs = |from: u32| scene((from..100).map(|id| job(&id.to_string(), "a", 2, 0)).collect());
    let mut view = View::new(jobs(0), None);
    (0..5).for_each(|_| view.press(Key::PageDown));
    view.update(Ok(jobs(20)));
    assert!(screen(&view).contains("> 50 "));
    view.press(Key::Open);
    view.update(Ok(jobs(60)));
    assert!(screen(&view).contains("Job 50 has ended."));
}

#[test]
fn figures_of_part_of_a_job_are_marked() {
    let part =
        JobTotals { world_size: Some(8), ranks: job("", "", 2, 0).ranks, ..JobTotals::default() };
    let row = list::lines(&[Job::new("7".into(), "ada".into(), vec![part])], None)[1].render(false);
    let words: Vec<_> = row.split_whitespace().collect();
    assert_eq!(
        words,
        ["7", "ada", "-", "2/8", "100", "s", "~65%", "~35%", "0%", "~65%", "computing"]
    );
}

#[test]
fn a_lost_daemon_is_shown_over_the_last_figures() {
    let mut view = View::new(scene(vec![job("7", "cfd", 2, 0)]), None);
    view.update(Err("no answer".into()));
    assert!(screen(&view).contains("Out of date: no answer") && screen(&view).contains("cfd"));
}
