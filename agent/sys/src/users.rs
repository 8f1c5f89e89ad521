//! Look-ups in the user database.

/// A user's name, or else the id. It can wait long for a directory server.
pub fn user_name(uid: u32) -> String {
    let user = nix::unistd::User::from_uid(uid.into()).ok().flatten();
    user.map_or_else(|| uid.to_string(), |user| user.name)
}
