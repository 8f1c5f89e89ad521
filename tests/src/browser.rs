//! Chromium, driven through the DevTools protocol on a pipe.

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::rig::Rig;
use crate::{cmd, host};

/// Runs the browser with no window and no background network traffic.
const FLAGS: [&str; 10] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--user-data-dir=browser",
    "--remote-debugging-pipe",
];

/// A browser with one tab. The [`Rig`] ends it.
pub struct Browser<'rig> {
    rig: &'rig Rig,
    commands: File,
    sent: u64,
    session: Option<Value>,
}

/// What a page did while loading.
#[derive(Debug)]
pub struct Visit {
    /// The URLs that the page requested, other than itself and `data:` URLs.
    pub requests: Vec<String>,
    /// The page's console messages, exceptions and dialogs.
    pub complaints: Vec<Value>,
}

impl<'rig> Browser<'rig> {
    /// Skips the test if Chromium is missing.
    pub fn start(rig: &'rig Rig) -> Result<Self> {
        let chromium = host::need_program("chromium")?;
        nix::unistd::mkfifo(&rig.path("browser.in"), Mode::S_IRWXU)?;
        // Open the FIFO for reading too, so that neither side blocks in `open`.
        let commands = File::options().read(true).write(true).open(rig.path("browser.in"))?;
        let as_root = host::need_root().is_ok().then_some("--no-sandbox");
        let command = cmd![chromium.display()].args(FLAGS).args(as_root);
        let command = command.after("exec 3<browser.in 4>browser.out");
        let home = rig.path("");
        rig.spawn(&command.env("HOME", home.display()).env("TMPDIR", home.display()))?;

        let mut browser = Self { rig, commands, sent: 0, session: None };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}))?;
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)?["sessionId"].take());
        for domain in ["Log", "Network", "Page", "Runtime"] {
            browser.call(&format!("{domain}.enable"), json!({}))?;
        }
        Ok(browser)
    }

    /// Loads a file of the scratch directory.
    pub fn open(&mut self, name: &str) -> Result<Visit> {
        let url = format!("file://{}", self.rig.path(name).display());
        let earlier = self.messages()?.len();
        self.call("Page.navigate", json!({"url": url}))?;
        let is_loaded = format!("document.readyState == 'complete' && location == {}", json!(url));
        let rig = self.rig;
        rig.eventually(|| (self.evaluate(&is_loaded)? == true).then_some(()).context("loading"))?;

        let mut visit = Visit { requests: Vec::new(), complaints: Vec::new() };
        for event in self.messages()?.drain(earlier..) {
            match event["method"].as_str().unwrap_or_default() {
                "Network.requestWillBeSent" => {
                    visit
                        .requests
                        .extend(event["params"]["request"]["url"].as_str().map(Into::into));
                }
                "Log.entryAdded"
                | "Page.javascriptDialogOpening"
                | "Runtime.consoleAPICalled"
                | "Runtime.exceptionThrown" => visit.complaints.push(event),
                _ => {}
            }
        }
        visit.requests.retain(|request| *request != url && !request.starts_with("data:"));
        Ok(visit)
    }

    /// Sets the window's width, and the `light` or `dark` scheme.
    pub fn emulate(&mut self, width: u32, scheme: &str) -> Result<()> {
        let size = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size)?;
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call("Emulation.setEmulatedMedia", media).map(drop)
    }

    /// The value of a JavaScript expression in the page.
    pub fn evaluate(&mut self, expression: &str) -> Result<Value> {
        let script = json!({"expression": expression, "returnByValue": true});
        let mut answer = self.call("Runtime.evaluate", script)?;
        ensure!(answer.get("exceptionDetails").is_none(), "{expression} gave {answer}");
        Ok(answer["result"]["value"].take())
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.sent += 1;
        let mut command = json!({"id": self.sent, "method": method, "params": params});
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes())?;
        let mut answer = self.rig.eventually(|| {
            let answer = self.messages()?.into_iter().find(|message| message["id"] == self.sent);
            answer.with_context(|| format!("no answer to {method}"))
        })?;
        ensure!(answer.get("error").is_none(), "{method} gave {answer}");
        Ok(answer["result"].take())
    }

    fn messages(&self) -> Result<Vec<Value>> {
        let bytes = std::fs::read(self.rig.path("browser.out"))?;
        let messages = bytes.split_inclusive(|&byte| byte == 0);
        let whole = messages.filter_map(|message| message.strip_suffix(&[0]));
        whole.map(|message| Ok(serde_json::from_slice(message)?)).collect()
    }
}
