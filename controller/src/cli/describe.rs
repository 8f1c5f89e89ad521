//! How each job of `corun` asks to be scheduled, by flags and by environment variables.

use anyhow::{Result, anyhow, ensure};
use lockstep_model::{Description, StopWith};

/// Flags that describe a job.
#[derive(clap::Args, Default)]
pub struct DescriptionArgs {
    /// Run the job at this position, from 1, as soon as it has work; may be repeated
    #[arg(long, value_name = "JOB", value_parser = position)]
    interactive: Vec<usize>,
    /// How to stop a job: freeze, signal:NAME or never, as in 2=signal:USR1; may be repeated
    #[arg(long, value_name = "JOB=HOW", value_parser = stop_with)]
    stop_with: Vec<(usize, StopWith)>,
}

impl DescriptionArgs {
    /// For each job, its description by the flags and its description by its environment.
    pub fn jobs(&self, commands: &[String]) -> Result<Vec<(Description, Description)>> {
        for &job in self.interactive.iter().chain(self.stop_with.iter().map(|(job, _)| job)) {
            let last = commands.len();
            ensure!(job <= last, "a flag names job {job}, but the last job is number {last}");
        }
        let describe = |(job, command): (usize, &String)| {
            let flagged = Description {
                interactive: self.interactive.contains(&job).then_some(true),
                stop_with: self.stop_with.iter().rfind(|it| it.0 == job).map(|it| it.1),
            };
            let own = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
            let inherited =
                Description::from_environment(|name| assigned(command, name).or_else(|| own(name)));
            Ok((flagged, inherited.map_err(|cause| anyhow!("job {job}: {cause}"))?))
        };
        (1..).zip(commands).map(describe).collect()
    }
}

fn position(text: &str) -> Result<usize, String> {
    let position = text.parse().ok().filter(|&position| position > 0);
    position.ok_or_else(|| "expected a job's position on the command line, from 1".into())
}

fn stop_with(text: &str) -> Result<(usize, StopWith), String> {
    let (job, how) = text.split_once('=').ok_or("expected JOB=HOW, such as 2=never")?;
    Ok((position(job)?, how.parse()?))
}

/// The value that a shell line assigns to a variable before its first program. A value that needs
/// the shell's expansion counts as empty: the agent reads it later from the ranks' environment.
fn assigned(line: &str, variable: &str) -> Option<String> {
    let mut quote = None;
    let words = line.split(|c: char| {
        match quote {
            None if "'\"".contains(c) => quote = Some(c),
            Some(open) if open == c => quote = None,
            _ => {}
        }
        quote.is_none() && (c.is_whitespace() || ";&".contains(c))
    });
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let assignments = words
        .filter(|word| !matches!(*word, "" | "env" | "export" | "exec"))
        .map_while(|word| word.split_once('=').filter(|(name, _)| is_name(name)));
    let (_, value) = assignments.filter(|(name, _)| *name == variable).last()?;
    Some(if value.contains(['$', '`', '\\']) {
        String::new()
    } else {
        value.replace(['\'', '"'], "")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_assignments_before_the_program_count() {
        for line in ["X=1 a", " A='b c' X=\"1\" a", "env X=0 X=1 a", "export X=1; a"] {
            assert_eq!(assigned(line, "X").as_deref(), Some("1"), "{line}");
        }
        for line in ["echo X=1", "A='b X=1' a", "XX=1 a", "./a=b X=1"] {
            assert_eq!(assigned(line, "X"), None, "{line}");
        }
        assert_eq!(assigned("X=$Y a", "X").as_deref(), Some(""));
    }

    #[test]
    fn mistakes_name_the_job() {
        let error = |flags: DescriptionArgs, line: &str| {
            flags.jobs(&[line.into()]).unwrap_err().to_string()
        };
        let flags = DescriptionArgs { interactive: vec![2], ..DescriptionArgs::default() };
        assert_eq!(error(flags, "a"), "a flag names job 2, but the last job is number 1");
        assert!(
            error(DescriptionArgs::default(), "LOCKSTEP_STOP_WITH=x a").starts_with("job 1: LOCK")
        );
    }
}
