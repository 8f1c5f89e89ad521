//! Speaking to the user on standard error, which may be closed, and is shared with the job.

use std::fmt::Display;
use std::io::Write;

use lockstep_text::printable;

/// The exit code for a failure of our own, as `env` and `timeout` have it.
pub const OWN_FAILURE: u8 = 125;

/// Prints one message. It may quote a user's text.
pub fn say(message: impl Display) {
    show(&format!("lockstep: {}\n", printable(&message.to_string())));
}

/// Prints text in one piece, without its colours unless a terminal wants them.
pub fn show(text: &str) {
    let mut stderr = std::io::stderr();
    // There is nowhere left to report a failure.
    let _ = match anstream::AutoStream::choice(&stderr) {
        anstream::ColorChoice::Never => {
            stderr.write_all(anstream::adapter::strip_str(text).to_string().as_bytes())
        }
        _ => stderr.write_all(text.as_bytes()),
    };
}

/// Prints a command's result on standard output, likewise. A reader that has gone is no failure.
pub fn print(text: &str) -> std::io::Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
