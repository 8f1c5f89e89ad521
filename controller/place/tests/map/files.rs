//! Host lists in each format.

use lockstep_model::Dialect;
use lockstep_place::map::{HostLayout, HostfileFormat, Hosts};

use crate::{by_host, hosts, map};

/// Each host as `user@name:slots/max_slots`.
fn listed(hosts: &Hosts) -> String {
    let hosts = hosts.iter().map(|host| {
        let user = host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let limit = host.max_slots.map(|limit| format!("/{limit}")).unwrap_or_default();
        format!("{user}{}:{}{limit}", host.name, host.slots)
    });
    hosts.collect::<Vec<_>>().join(" ")
}

#[test]
fn open_mpi_files_have_many_spellings() {
    let text = "\
# one comment
ann@a\tSlots = 2  max-slots= 4 // another
/* a third,
   b slots=9 */ b count=3 username=bob
10.0.0.1 cpu_max=5
fe80::1 cpu=2 max_slots=0
c[1-2] slots=2 sockets-per-board=2 cores_per_socket=3
";
    let hosts = hosts(text);
    assert_eq!(listed(&hosts), "ann@a:2/4 bob@b:3 10.0.0.1:5/5 fe80::1:2 c1:2 c2:2");
    assert_eq!(hosts[5].layout.cores().len(), 6);
}

#[test]
fn a_pbs_file_counts_lines_in_first_seen_order() {
    assert_eq!(listed(&hosts("b\na\nB\n\nb\n")), "b:3 a:1");
}

#[test]
fn hydra_takes_its_lines_in_turn_and_then_again() {
    let hosts = hosts("a:2 binding=user:0,1 user=ann\nb # one\na:1");
    assert_eq!(listed(&hosts), "ann@a:3 b:1");
    assert_eq!(by_host(&map(&hosts, "slot:oversubscribe", &[7]).unwrap()), "a 0-1,3-5; b 2,6");
    let plain =
        Hosts::parse("a\nb\na", Some(HostfileFormat::Hydra), &HostLayout::default()).unwrap();
    assert_eq!(by_host(&map(&plain, "slot", &[3]).unwrap()), "a 0,2; b 1");
}

#[test]
fn lists_on_the_command_line_count_mentions() {
    let list = |text| Hosts::from_list(text, &HostLayout::default()).map(|hosts| listed(&hosts));
    assert_eq!(list("a,a,b"), list("a:2,b"));
    assert_eq!(list("a,n[1-2]:4,::1").unwrap(), "a:1 n1:4 n2:4 ::1:1");
    assert!(list("a:x").is_err() && list("-oProxyCommand").is_err());
}

#[test]
fn slurm_counts_follow_the_node_list() {
    let list = |nodes, counts| {
        Hosts::from_slurm(nodes, counts, &HostLayout::default()).map(|hosts| listed(&hosts))
    };
    assert_eq!(list("cn[01-02],gpu5", Some("16(x2),8")).unwrap(), "cn01:16 cn02:16 gpu5:8");
    assert_eq!(list("cn[01-03,07],gpu5", None).unwrap(), "cn01:1 cn02:1 cn03:1 cn07:1 gpu5:1");
    assert_eq!(list("r[1-2]n[1-2]", None).unwrap(), "r1n1:1 r1n2:1 r2n1:1 r2n2:1");
    assert_eq!(list("a,b", Some("4")).unwrap_err(), "there are 2 hosts but 1 counts");
    assert!(list("a", Some("1(x9999999)")).is_err() && list("a[2-1]", None).is_err());
}

#[test]
fn a_fault_is_given_with_its_line() {
    let cases = [
        ("# nothing", "no host is named"),
        ("a\n/* \n */ b slot=2", "line 3: unknown key \"slot\""),
        ("a\nb /* open", "line 2: this /* has no */"),
        ("a slots=4 max_slots=2", "line 1: a has 4 slots, above its max_slots of 2"),
        ("a slots=-1", "line 1: slots: expected a count"),
        ("a slots=", "line 1: slots: expected a count"),
        ("a 4", "line 1: expected KEY=VALUE, not \"4\""),
        ("slots=4", "line 1: \"slots=4\" is not a name"),
        ("a:2\nb slots=2", "line 2: \"slots\" is not a key of a Hydra file"),
        ("a cores=0", "line 1: a host has from 1 to 16384 cores"),
        ("a cores=99999 sockets=99999", "line 1: a host has from 1 to 16384 cores"),
        ("a cores=2 cpu_set=1-2", "line 1: cpu_set: expected some of the host's 2 cores"),
        ("a;b", "line 1: \"a;b\" is not a name"),
    ];
    for (text, expected) in cases {
        let error = Hosts::parse(text, None, &HostLayout::default()).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{text}: {error}");
    }
}

#[test]
fn a_port_is_read_and_a_rank_file_warns_of_it() {
    let hosts = hosts("localhost slots=2 port=2222");
    assert_eq!((listed(&hosts), hosts[0].port), ("localhost:2".into(), Some(2222)));
    let warnings = map(&hosts, "slot", &[2]).unwrap().rank_file_warnings(Dialect::OpenMpi4);
    assert!(warnings[0].contains("the port of localhost"), "{warnings:?}");
    let error = Hosts::parse("a\nb port=65536", None, &HostLayout::default()).unwrap_err();
    assert_eq!(error.to_string(), r#"line 2: port: expected 1 to 65535, not "65536""#);
}

#[test]
fn an_ipv6_address_keeps_its_last_group() {
    let both = "2001:db8::3000:1:2 2001:db8::3000:2:2";
    let bare = hosts("2001:db8::3000:1 slots=2\n2001:db8::3000:2 slots=2");
    let written = map(&bare, "slot", &[4]).unwrap().rank_file(Dialect::Hydra).unwrap().text;
    assert_eq!(written, "[2001:db8::3000:1]:2\n[2001:db8::3000:2]:2\n");
    let list =
        Hosts::from_list("[2001:db8::3000:1]:2,[2001:db8::3000:2]:2", &HostLayout::default());
    for read in [bare, hosts(&written), list.unwrap()] {
        assert_eq!(listed(&read), both);
    }
    assert_eq!(listed(&hosts("[::1]\nann@[::2] slots=3")), "::1:1 ann@::2:3");
    assert_eq!(listed(&hosts("fe80::1%eth0 slots=2")), listed(&hosts("[fe80::1%eth0]:2")));
    assert!(Hosts::parse("[::1]2", None, &HostLayout::default()).is_err());
    for bad in ["[::1", "2001:db8:0:0:0:0:0:1:4"] {
        let error = Hosts::parse(bad, None, &HostLayout::default()).unwrap_err().to_string();
        assert!(error.contains("is not an IPv6 address"), "{error}");
    }
}
