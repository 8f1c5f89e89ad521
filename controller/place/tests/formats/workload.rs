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
