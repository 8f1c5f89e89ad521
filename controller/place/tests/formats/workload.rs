use lockstep_place::CommClass;
use lockstep_place::workload::parse;

const REST: &str = "-1 -1 1 1 1 -1 -1 -1 -1 -1";

#[test]
fn swf_falls_back_on_the_requested_size() {
    let log = format!(
        "; MaxProcs: 8\n\n 1 0.5 -1 10.25 4 -1 -1 8 {REST}\n7\t9 0 20 -1 -1 -1 6 {REST}\n\
         8 3 0 -1 2 -1 -1 2 {REST}\n9 3 0 5 0 -1 -1 -1 {REST}"
    );
    let records = parse(&log).unwrap();
    let read: Vec<_> =
        records.iter().map(|it| (it.submit, it.run_time, it.size, it.is_usable())).collect();
    assert_eq!(
        read,
        [(0.5, 10.25, 4, true), (9.0, 20.0, 6, true), (3.0, -1.0, 2, false), (3.0, 5.0, 0, false)]
    );
}

#[test]
fn the_papers_logs_give_class_and_share() {
    let jobs = "a 0 60 4 1 90\nb 5 60 2 0 10";
    let records = parse(&format!("JOB_NAME Submit Runtime Nodes Comment Perc\n{jobs}")).unwrap();
    assert_eq!(records[0].communication, Some((CommClass::Comm, 0.9)));
    assert_eq!(records[1].communication, Some((CommClass::Compute, 0.1)));
    assert_eq!(parse(jobs).unwrap(), records);
}

#[test]
fn faults_are_named_with_their_line() {
    for (log, message) in [
        ("a 0 60 4 1 90\nb 0 60 4 1", "line 2: expected 6 fields"),
        ("a 0 60 4 2 90", "line 1: Comment is \"2\""),
        ("a 0 60 4 1 101", "line 1: Perc is 101"),
        ("a 0 NaN 4 1 90", "line 1: Runtime is \"NaN\""),
        ("Job_name Runtime Submit Nodes Comment Perc", "line 1: Submit is \"Runtime\""),
        ("a,0,60,4,1,90", "line 1: expected the 18 numbers of SWF"),
        (&format!(";\n1 0 0 1e99 1 0 0 1 {REST}"), "line 2: the run time is \"1e99\""),
        ("; MaxProcs: 8", "the log has no jobs"),
    ] {
        let error = parse(log).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

const SACCT: &str = "\
JobID|JobName|Submit|Start|End|Elapsed|NNodes|NodeList
8|b|2025-01-01T10:01:00|2025-01-01T10:02:00|Unknown|00:10:00|3|n[1-2,7]
8.batch|batch|2025-01-01T10:02:00|2025-01-01T10:02:00|Unknown|00:10:00|1|n1
7_1|a|2025-01-01T10:00:00|2025-01-01T10:00:05|2025-01-02T12:03:09|1-02:03:04|1.50K|m[1-1536]
9|c|2025-01-01T10:03:00|None|2025-01-01T10:04:00|00:00:00|4|None assigned
";

/// Each job's name, submission after the first, run time and nodes.
fn sacct_jobs(log: &str) -> Vec<(String, f64, f64, u64)> {
    let records = parse(log).unwrap();
    let first = records[0].submit;
    records.into_iter().map(|it| (it.name, it.submit - first, it.run_time, it.size)).collect()
}

/// The log with each line's fields changed and joined.
fn resaved(change: impl Fn(Vec<&str>) -> String) -> String {
    SACCT.lines().map(|line| change(line.split('|').collect()) + "\n").collect()
}

#[test]
fn sacct_gives_jobs_by_submission_and_no_steps() {
    let jobs = [("7_1", 0.0, 93_784.0, 1536), ("8", 60.0, 600.0, 3), ("9", 180.0, 0.0, 4)];
    assert_eq!(sacct_jobs(SACCT), jobs.map(|it| (it.0.to_owned(), it.1, it.2, it.3)));
    assert_eq!(sacct_jobs(&resaved(|it| it[..7].join("|"))), sacct_jobs(SACCT));
    // Without Elapsed, a running job lasts until the log's last time.
    let spans = sacct_jobs(&resaved(|it| [&it[..5], &it[6..]].concat().join("|")));
    assert_eq!([spans[0].2, spans[1].2, spans[2].2], [93_784.0, 93_669.0, 0.0]);
}

#[test]
fn sacct_gives_no_time_that_it_does_not_have() {
    assert_eq!(sacct_jobs(&SACCT.replace("00:10:00|3", "INVALID|3"))[1].2, 0.0);
    let later = SACCT.replace("00:10:00", "05:00:00");
    for joined in [format!("{SACCT}{later}"), format!("{later}{SACCT}")] {
        assert_eq!(sacct_jobs(&joined)[1].2, 18_000.0);
    }
}

#[test]
fn sacct_reads_alike_however_it_was_saved() {
    for log in [
        resaved(|it| it.join("|") + "|"),
        resaved(|it| it.join(" | ")),
        resaved(|it| Vec::from_iter(it.into_iter().rev()).join("|")),
        resaved(|it| format!("\"{}\"", it.join("\",\""))),
        resaved(|it| it.join(";").replace("01T", "01 ")),
        resaved(|it| it.join("\t")).to_lowercase().replace("01t", "01T"),
        SACCT.replace("|b|", "|\"b | x|"),
        format!("# January\n\n{SACCT}\n{SACCT}"),
        format!("$ sacct -P -o JobID,Submit | tee log\n{SACCT}"),
        format!("sep=;\nJobs of January;;;\n{}", resaved(|it| it.join(";"))),
        SACCT.replace("2025-01-0", "2025/01/0"),
    ] {
        assert_eq!(parse(&log), parse(SACCT), "{log}");
    }
}

#[test]
fn sacct_faults_are_named_with_their_line() {
    for (log, message) in [
        (SACCT.replace("JobID|", "User|"), "line 1: the header lacks JobID"),
        (
            SACCT.replace("\n9|c|2025-01-01T", "\n\n9|c|1/1/25 "),
            "line 6: Submit is \"1/1/25 10:03:00\"",
        ),
        (SACCT.replace("2025-01-01T10:03:00", "45658.42"), "line 5: Submit is \"45658.42\""),
        (format!("Jobs\n\n{}", SACCT.replace("9|c|", "x|c|")), "line 7: JobID is \"x\""),
        (format!("6|a|1\n{SACCT}"), "line 1: this looks like the output of sacct"),
        (SACCT.replace("9|c|", "Total|c|"), "line 5: JobID is \"Total\""),
        (SACCT.replace("1-02:03:04", "1 day"), "line 4: Elapsed is \"1 day\""),
        (SACCT.replace("|3|n[1-2,7]", ""), "line 2: the line has 6 fields, and the header 8"),
        (SACCT.split_once('\n').unwrap().1.into(), "line 1: this looks like the output of sacct"),
        (resaved(|it| it.join("  ")), "line 1: this looks like the output of sacct"),
    ] {
        let error = parse(&log).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}
