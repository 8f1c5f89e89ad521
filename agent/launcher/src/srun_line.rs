//! Reads from a user's `srun` line how many tasks it starts, and how it lays them out.

/// The options that are read, by their letters and names. The first four may stand beside a layout
/// of ours, and the others say where tasks go.
const OPTIONS: [(Option<char>, &str); 15] = [
    (Some('n'), "ntasks"),
    (Some('c'), "cpus-per-task"),
    (None, "ntasks-per-node"),
    (None, "mpi"),
    // Slurm 24.11 refuses it beside the arbitrary distribution, whatever its value.
    (Some('N'), "nodes"),
    (Some('w'), "nodelist"),
    (Some('F'), "nodefile"),
    (Some('x'), "exclude"),
    (Some('m'), "distribution"),
    (Some('r'), "relative"),
    (Some('Z'), "no-allocate"),
    (None, "tasks-per-node"),
    (None, "jobid"),
    (None, "het-group"),
    (None, "multi-prog"),
];
/// The letters that take no value, so that another letter can follow.
const SWITCH_LETTERS: &str = "EHlOQsuvXhV";
/// The letters whose value, if there is one, is in the same word.
const OPTIONAL_LETTERS: &str = "kKI";
/// The names that never take the next word, which may then be the program.
const SWITCH_NAMES: &str = "bcast compress contiguous disable-status exact exclusive hold immediate \
    kill-on-bad-exit label nice no-kill overcommit overlap oversubscribe preserve-env propagate pty \
    quiet quit-on-interrupt reboot resv-ports send-libs spread-job unbuffered use-min-nodes verbose whole";

/// What the words after `srun` say about the step's tasks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SrunLine {
    /// `--ntasks`
    pub tasks: Option<u32>,
    /// `--cpus-per-task`
    pub cpus_per_task: Option<u32>,
    /// `--ntasks-per-node`
    pub tasks_per_node: Option<u32>,
    /// `--mpi`
    pub mpi: Option<String>,
}

impl SrunLine {
    /// Reads the words as `getopt_long` would. The error is a word that lays the tasks out.
    pub fn parse(words: &[String]) -> Result<Self, String> {
        let (mut line, mut rest) = (Self::default(), words.iter().map(String::as_str).peekable());
        while let Some(word) = rest.next_if(|it| it.starts_with('-') && *it != "--") {
            let (name, attached) = match word.strip_prefix("--") {
                Some(long) => by_name(long),
                None => by_letters(&word[1..]),
            };
            let value = attached.or_else(|| rest.next_if(|it| !it.starts_with('-')));
            let count = || value.and_then(|it| it.parse().ok()).filter(|&it| it > 0).ok_or(word);
            match name {
                None => {}
                Some("ntasks") => line.tasks = Some(count()?),
                Some("cpus-per-task") => line.cpus_per_task = Some(count()?),
                Some("ntasks-per-node") => line.tasks_per_node = Some(count()?),
                Some("mpi") => line.mpi = value.map(String::from),
                Some(_) => return Err(word.into()),
            }
        }
        // A colon starts another component of a heterogeneous step.
        if rest.any(|word| word == ":") { Err(":".into()) } else { Ok(line) }
    }
}

/// The option among [`OPTIONS`] that a word gives, and its value unless that is the next word.
type Given<'a> = (Option<&'static str>, Option<&'a str>);

/// A name may be abbreviated.
fn by_name(word: &str) -> Given<'_> {
    let (start, value) = word.split_once('=').map_or((word, None), |it| (it.0, Some(it.1)));
    let name = OPTIONS.iter().map(|it| it.1).find(|name| name.starts_with(start));
    let is_switch = name.is_none() && SWITCH_NAMES.split(' ').any(|it| it.starts_with(start));
    (name, value.or(is_switch.then_some("")))
}

fn by_letters(word: &str) -> Given<'_> {
    let mut rest = word.trim_start_matches(|it| SWITCH_LETTERS.contains(it)).chars();
    let Some(letter) = rest.next().filter(|&it| !OPTIONAL_LETTERS.contains(it)) else {
        return (None, Some(""));
    };
    let name = OPTIONS.iter().find(|it| it.0 == Some(letter)).map(|it| it.1);
    (name, Some(rest.as_str()).filter(|it| !it.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<SrunLine, String> {
        SrunLine::parse(&Vec::from_iter(line.split(' ').map(String::from)))
    }

    #[test]
    fn only_the_options_before_the_program_count() {
        let eight = SrunLine { tasks: Some(8), ..SrunLine::default() };
        for line in ["-n8 app", "-J x -n 8 app -n 2", "-l --ntasks=8 app -N 3", "-uln8 -K1 app"] {
            assert_eq!(parse(line), Ok(eight.clone()), "{line}");
        }
        let with_mpi = SrunLine { mpi: Some("pmix".into()), ..eight.clone() };
        assert_eq!(parse("--mpi pmix -n 8 app -n 2"), Ok(with_mpi));
        let with_cpus = SrunLine { cpus_per_task: Some(2), ..eight };
        assert_eq!(parse("-l --ntasks=8 -c 2 app -N 3"), Ok(with_cpus));
        assert_eq!(parse("-n 8 -N2 app"), Err("-N2".into()));
        for line in ["app -n 2", "--label app -m x", "--unbuf app -n2", "-O app -n2", "-k app -n2"]
        {
            assert_eq!(parse(line), Ok(SrunLine::default()), "{line}");
        }
    }

    #[test]
    fn letters_may_be_joined_and_names_cut_short() {
        let line = parse("-ln 2 --cpus-per-t 3 --ntasks-per-node=4 --mpi pmi2 app").unwrap();
        assert_eq!([line.tasks, line.cpus_per_task, line.tasks_per_node], [2, 3, 4].map(Some));
        assert_eq!(line.mpi.as_deref(), Some("pmi2"));
        for word in ["-lw", "--distrib=cyclic", "-lN2", "--multi-prog"] {
            assert_eq!(parse(&format!("{word} x app")), Err(word.into()));
        }
        assert_eq!(parse("a : b"), Err(":".into()));
    }
}
