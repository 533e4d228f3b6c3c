"""From users' files to the tokens that serving would see."""
