"""Does `pmp.sample` return the equation's own posterior, or else say that it does not?"""
