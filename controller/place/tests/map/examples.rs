//! Mappings and errors worked out from the rules.

use lockstep_model::{Dialect, RankFileFormat};
use lockstep_place::map::{MapProgram, MapRequest};

use crate::{by_host, cores, hosts, map, rules};

const H: &str = "n1 slots=4\nn2 slots=2\nn3 slots=2";
const M: &str = "n1 slots=4 max_slots=4\nn2 slots=2 max_slots=3\nn3 slots=2";
const T: &str = "t1 slots=8 sockets=2 cores=4\nt2 slots=8 sockets=2 cores=4";
const BIG: &str = "b slots=16 boards=2 sockets=2 numa=2 cores=4";

#[test]
fn ranks_are_dealt_to_hosts() {
    let cases: [(_, _, &[u32], _); _] = [
        (H, "slot", &[0], "n1 0-3; n2 4-5; n3 6-7"),
        (H, "node", &[8], "n1 0,3,6-7; n2 1,4; n3 2,5"),
        (H, "slot:oversubscribe", &[13], "n1 0-3,8-11; n2 4-5,12; n3 6-7"),
        (M, "slot:oversubscribe", &[13], "n1 0-3; n2 4-5,8; n3 6-7,9-12"),
        (H, "ppr:2:node:oversubscribe", &[5], "n1 0-1; n2 2-3; n3 4"),
        (H, "balance:oversubscribe", &[7], "n1 0-2; n2 3-4; n3 5-6"),
        (H, "node:oversubscribe", &[2, 3], "n1 0,3; n2 1,4; n3 2"),
        (H, "slot:oversubscribe", &[4, 2], "n1 0-3; n2 4-5"),
        (H, "slot:oversubscribe", &[8, 3], "n1 0-3,10; n2 4-5; n3 6-9"),
        (H, "node:oversubscribe", &[8], "n1 0,3,6; n2 1,4,7; n3 2,5"),
        (H, "node", &[0], "n1 0; n2 1; n3 2"),
        (H, "node:ppr=2", &[0], "n1 0,3; n2 1,4; n3 2,5"),
        (H, "ppr:1:node", &[0], "n1 0; n2 1; n3 2"),
        (H, "balance", &[0], "n1 0-3; n2 4-5; n3 6-7"),
        (H, "balance:oversubscribe", &[0], "n1 0-2; n2 3-5; n3 6-7"),
        (T, "ppr:1:socket", &[0], "t1 0-1; t2 2-3"),
        ("a\nb slots=0\nc", "slot", &[2], "a 0; c 1"),
        ("a\nb slots=0\nc", "slot:oversubscribe", &[3], "a 0; b 1; c 2"),
    ];
    for (file, how, sizes, expected) in cases {
        assert_eq!(by_host(&map(&hosts(file), how, sizes).unwrap()), expected, "{how} {sizes:?}");
    }
}

#[test]
fn ranks_are_bound_inside_hosts() {
    let cases: [(_, _, &[u32], _); _] = [
        (T, "slot core", &[5], "0 1 2 3 4"),
        (T, "socket core", &[5], "0 4 1 5 2"),
        (T, "ppr:2:socket socket", &[5], "0-3 0-3 4-7 4-7 0-3"),
        (T, "ppr:2:socket", &[3], "0-3 0-3 4-7"),
        (T, "ppr:2:socket none", &[1], "any"),
        (T, "ppr:1:socket core", &[3, 3], "0 4 0 4 1 1"),
        (T, "socket", &[2], "any any"),
        (T, "node core", &[4], "0 0 1 1"),
        (T, "socket:pe=2", &[4], "0-1 4-5 2-3 6-7"),
        (T, "slot:pe=3 socket", &[2], "0-3 0-7"),
        (BIG, "board core", &[4], "0 8 1 9"),
        (BIG, "numa numa", &[3], "0-1 2-3 4-5"),
        (BIG, "ppr:5:board core", &[6], "0 1 2 3 4 8"),
        (BIG, "socket board", &[3], "0-7 0-7 8-15"),
        ("a sockets=2 cores=2", "socket:oversubscribe core", &[6], "0 2 1 3 0 2"),
        ("a slots=4 sockets=2 cores=4 cpu_set=1-3,6", "socket core", &[4], "1 6 2 3"),
    ];
    for (file, how, sizes, expected) in cases {
        assert_eq!(cores(&map(&hosts(file), how, sizes).unwrap()), expected, "{how} {sizes:?}");
    }
}

#[test]
fn an_error_gives_its_numbers() {
    let cases: [(_, _, &[u32], _); _] = [
        (H, "node", &[9], "the job wants 9 ranks, but there are free slots for 8"),
        ("a max_slots=2", "slot:oversubscribe", &[1, 2], "program 2 wants 2 ranks, but max_slots"),
        (H, "slot", &[2, 0], "each of the job's 2 programs needs its own -n"),
        (H, "ppr:1:node", &[4], "wants 4 ranks, but ppr:1:node gives 3 on 3 nodes"),
        (H, "ppr:3:node:oversubscribe", &[5], "3 ranks per node are more than the 2 slots"),
        (H, "ppr:2:node:oversubscribe", &[7], "7 ranks, but ppr:2:node gives 6 on 3 nodes with 8"),
        ("a slots=1\nb slots=5", "ppr:2:node", &[4], "free slots for 3"),
        (H, "socket", &[0], "mapping by socket gives no number of ranks"),
        ("a\n^a", "slot", &[1], "no host is left"),
        ("a slots=0", "slot", &[0], "have no slots"),
        ("a slots=3 cores=2", "slot core", &[3], "rank 2 would have to share a core"),
        (T, "socket:pe=5", &[1], "needs 5 cores, but one socket of t1 has 4"),
        (H, "slot:oversubscribe", &[u32::MAX], "at most 16777216 ranks"),
    ];
    for (file, how, sizes, expected) in cases {
        let error = map(&hosts(file), how, sizes).unwrap_err();
        assert!(error.contains(expected), "{how} {sizes:?}: {error}");
    }
}

#[test]
fn oversubscribing_a_small_host_gives_a_warning() {
    let hosts = hosts("a slots=1\nb slots=5");
    let mapping = map(&hosts, "ppr:2:node:oversubscribe", &[0]).unwrap();
    assert_eq!(mapping.warnings(), ["these hosts have more ranks than slots: a"]);
}

#[test]
fn lists_are_narrowed() {
    let all = hosts(H);
    let on = |list: &str| MapProgram { hosts: Some(hosts(list)), ..MapProgram::of(2) };
    let programs = [on("n3"), on("^n1"), MapProgram::of(1)];
    let mapping = MapRequest::new(&all, &programs, rules("slot")).map().unwrap();
    assert_eq!(by_host(&mapping), "n1 4; n2 2-3; n3 0-1");
    let error = MapRequest::new(&all, &[on("n9")], rules("slot")).map().unwrap_err();
    assert!(error.to_string().contains("n9"));

    let programs = [MapProgram::of(3)];
    let request = MapRequest::new(&all, &programs, rules("node:nolocal"));
    let mapping = MapRequest { local_host: Some("N1.example.org"), ..request }.map().unwrap();
    assert_eq!(by_host(&mapping), "n2 0,2; n3 1");
}

#[test]
fn each_launcher_gets_its_own_file() {
    let hosts = hosts(T);
    let file = |how, ranks, launcher| map(&hosts, how, &[ranks]).unwrap().rank_file(launcher);
    let text = |how, ranks, launcher| file(how, ranks, launcher).unwrap().text;
    assert!(text("socket core", 5, Dialect::OpenMpi4).contains("\nrank 1=t1 slot=1:0\n"));
    assert!(text("ppr:2:socket", 5, Dialect::OpenMpi5).ends_with("\nrank 4=t2 slot=0:0-3\n"));
    assert!(text("slot:pe=3", 2, Dialect::OpenMpi4).ends_with("\nrank 1=t1 slot=3-5\n"));
    assert_eq!(text("node", 3, Dialect::OpenMpi4), "t1\nt2\nt1\n");
    assert_eq!(text("slot", 9, Dialect::Hydra), "t1:8\nt2:1\n");
    assert_eq!(text("socket:pe=2", 2, Dialect::Hydra), "t1:2 binding=user:0+1,4+5\n");
    assert_eq!(
        text("node core", 3, Dialect::Hydra),
        "t1:1 binding=user:0,1\nt2:1 binding=user:0\n"
    );

    let srun = file("ppr:1:socket", 3, Dialect::Srun).unwrap();
    assert_eq!(srun.text, "t1\nt1\nt2\n");
    assert_eq!(srun.format, RankFileFormat::SlurmHosts { cpu_masks: Some("0xf,0xf0".into()) });
}

#[test]
fn hydra_gets_an_irregular_order_by_runs_or_by_a_rank_map() {
    let hosts = hosts("unused slots=0\na slots=3\nb");
    let file = |launcher| map(&hosts, "node", &[4]).unwrap().rank_file(launcher).unwrap();
    assert_eq!(file(Dialect::Hydra).text, "a:1\nb:1\na:2\n");
    assert_eq!(file(Dialect::Hydra5).text, "a:3\nb:1\n");
    let rank_map = Some("(vector,(0,1,1),(1,1,1),(0,1,2))".into());
    assert_eq!(
        file(Dialect::Hydra5).format,
        RankFileFormat::HydraMachines { is_bound: false, rank_map }
    );
}

#[test]
fn srun_is_not_given_a_binding_that_it_cannot_make() {
    let hosts = hosts("a cores=2\nb cores=2 cpu_set=1");
    let error = map(&hosts, "slot core", &[2]).unwrap().rank_file(Dialect::Srun).unwrap_err();
    assert!(error.to_string().contains("a and b differ"));
}
