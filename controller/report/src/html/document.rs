//! The frame of every page: its head, style sheet and footer.

use lockstep_text::terminal::fit;
use maud::{DOCTYPE, Markup, PreEscaped, html};

/// The content security policy: even if escaping failed, the page could not run or fetch anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

pub fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (fit(title, 100)) " · Lockstep" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                main { (body) }
                footer {
                    span { "~ marks an estimate, and ≥ a lower bound." }
                    span { "Made by Lockstep " (env!("CARGO_PKG_VERSION")) }
                }
            }
        }
    };
    page.into_string() + "\n"
}
