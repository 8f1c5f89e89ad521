//! Look-ups in the user database.

/// A user's name, or the id if it has none. The look-up can block for long on a directory server.
pub fn user_name(uid: u32) -> String {
    let user = nix::unistd::User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| uid.to_string(), |user| user.name)
}
