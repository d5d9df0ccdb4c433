"""The models that propose draft tokens beside a head. Each is a Drafter to the scheduler."""
