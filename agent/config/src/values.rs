//! Numbers and strings that are checked as they are read, and so cannot hold a bad value.

use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::expand::{is_variable, pieces};

/// A whole number from `MIN` to `MAX`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(try_from = "Value")]
pub struct WholeNumber<const MIN: u64, const MAX: u64 = 1_000_000_000>(pub(crate) u64);

impl<const MIN: u64, const MAX: u64> WholeNumber<MIN, MAX> {
    /// The number.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl<const MIN: u64, const MAX: u64> TryFrom<Value> for WholeNumber<MIN, MAX> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_u64() {
            Some(number) if (MIN..=MAX).contains(&number) => Ok(Self(number)),
            _ if MIN == MAX => Err(format!("expected {MIN}")),
            _ => Err(format!("expected a whole number from {MIN} to {MAX}")),
        }
    }
}

/// An endpoint's URL. It is shown as it was written.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String", bound = "T: FromStr<Err = String>")]
pub struct EndpointUrl<T> {
    text: String,
    /// The parsed form of the URL.
    pub target: T,
}

impl<T: FromStr<Err = String>> TryFrom<String> for EndpointUrl<T> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(Self { target: text.parse()?, text })
    }
}

impl<T> Serialize for EndpointUrl<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}

/// Defines string types, each with the function that checks its text.
macro_rules! checked_strings {
    ($($(#[$doc:meta])* $name:ident: $check:path;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(try_from = "String")]
        pub struct $name(pub(crate) String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                $check(&text).map(|()| Self(text))
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }
    )*};
}

checked_strings! {
    /// A name that is safe in a list in an environment variable, and on a command line.
    PlainName: plain_name;
    /// A path whose variables are not yet [expanded](crate::expand()).
    PathTemplate: path_template;
    /// An option for `sbatch`, in one word.
    SbatchOption: sbatch_option;
    /// The name of an environment variable.
    VariableName: variable_name;
    /// `HOST:PORT`.
    HostPort: host_port;
    /// A value for `--budget`.
    BudgetText: budget;
}

fn expect(is_good: bool, what: &str) -> Result<(), String> {
    if is_good { Ok(()) } else { Err(format!("expected {what}")) }
}

/// Checks the name of a site or a variant.
pub(crate) fn label(name: &str) -> Result<(), String> {
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "._-+".contains(c)) {
        return Err(format!("{name:?} is not a valid name: use letters, digits and ._-+"));
    }
    Ok(())
}

fn plain_name(text: &str) -> Result<(), String> {
    let is_plain = |c: char| !c.is_whitespace() && !c.is_control();
    expect(!text.is_empty() && text.chars().all(is_plain), "a name with no space in it")
}

fn path_template(text: &str) -> Result<(), String> {
    pieces(text)?;
    expect(!text.is_empty(), "a path")
}

fn sbatch_option(text: &str) -> Result<(), String> {
    expect(text.starts_with('-'), "an option in one word, such as --qos=debug")
}

fn variable_name(text: &str) -> Result<(), String> {
    expect(is_variable(text), "the name of an environment variable")
}

fn host_port(text: &str) -> Result<(), String> {
    let is_good =
        |(host, port): (&str, &str)| plain_name(host).is_ok() && port.parse::<u16>().is_ok();
    expect(text.rsplit_once(':').is_some_and(is_good), "HOST:PORT")
}

fn budget(text: &str) -> Result<(), String> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let is_good =
        text.eq_ignore_ascii_case("off") || percent.is_some_and(|p| p > 0.0 && p <= 100.0);
    expect(is_good, "a percentage above 0 and up to 100, such as \"1%\", or \"off\"")
}
